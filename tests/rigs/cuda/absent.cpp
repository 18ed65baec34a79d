// Functions that have to exist, and need not do anything. They stand apart from the headers that declare them.
#define SUCCEEDS(name) extern "C" int name() { return 0; }
#define REFUSES(name) extern "C" int name() { return 3; }

SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)
REFUSES(cuGetExportTable)  // NVRTC crashes if it is missing, and compiles if it refuses
REFUSES(cuCtxGetLimit)
REFUSES(cuCtxSetLimit)
REFUSES(cuPointerGetAttributes)
REFUSES(nvmlDeviceGetComputeRunningProcesses)
REFUSES(nvmlDeviceGetGpuFabricInfoV)
REFUSES(nvmlDeviceGetHandleByPciBusId_v2)
REFUSES(nvmlDeviceGetNvLinkRemoteDeviceType)
REFUSES(nvmlDeviceGetNvLinkRemotePciInfo_v2)
REFUSES(nvmlSystemGetCudaDriverVersion_v2)
