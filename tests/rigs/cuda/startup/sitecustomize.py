from rigs import cuda_device

cuda_device.install()
