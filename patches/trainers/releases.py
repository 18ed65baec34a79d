"""The newest release of each trainer on which its tests have passed, for `Patch(..., tested_with=...)`."""

TRL = "trl==1.21.0"
VERL = "verl==0.9.1"
MS_SWIFT = "ms-swift==4.6.0"
LLAMA_FACTORY = "llamafactory==0.9.5"
