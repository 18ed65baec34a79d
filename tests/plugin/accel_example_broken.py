raise ImportError("libvendor.so is missing")
