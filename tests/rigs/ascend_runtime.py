"""Build stand-ins for CANN's libraries, so that the real torch_npu loads and keeps `npu:0` in host memory.

    python tests/rigs/ascend_runtime.py FOLDER      # then put FOLDER on LD_LIBRARY_PATH

Launches do nothing; `ascend_device` supplies the values. RIG_SOC names the chip, one of `PRODUCTS`.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

PRODUCTS = {
    "Ascend910B3": "A2",
    "Ascend910_9392": "A3",
    "Ascend950PR_9599": "950",
    "Ascend310P3": "310P",
    "Ascend910B": "910A",
}

PRELUDE = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int device_is_set;
int is_named_a_stand_in;

enum { DEVICE_TO_DEVICE = 3, STREAM_CAPTURED = 107027 };
void *capturing_stream;
long captures;
int is_invalidated;
pthread_t capturing_thread;
int (*replay)(long graph);

static int invalidate() { is_invalidated = 1; return STREAM_CAPTURED; }
static int is_captured(void *stream) { return capturing_stream && stream == capturing_stream; }
static int is_capturing_thread() { return capturing_stream && pthread_equal(capturing_thread, pthread_self()); }
"""
NEW_HANDLE = "int {}(void **handle) {{ *handle = malloc(1); return 0; }}"
ALLOCATE = "int {}(void **block, size_t size) {{ return posix_memalign(block, 512, size + 1); }}"
RELEASE = "int {}(void *block) {{ free(block); return 0; }}"
SUCCEED = "int {}() {{ return 0; }}"
WAIT_FOR_STREAM = "int {}(void *stream) {{ return is_captured(stream) ? invalidate() : 0; }}"
WAIT_FOR_DEVICE = "int {}() {{ return capturing_stream ? invalidate() : 0; }}"

BODIES = {
    "aclrtCreateStream": NEW_HANDLE,
    "aclrtCreateStreamWithConfig": NEW_HANDLE,
    "aclrtCreateEventWithFlag": NEW_HANDLE,
    "aclrtCreateEventExWithFlag": NEW_HANDLE,
    "aclrtMalloc": ALLOCATE,
    "aclrtMallocAlign32": ALLOCATE,
    "aclrtMallocHost": ALLOCATE,
    "aclrtFree": RELEASE,
    "aclrtFreeHost": RELEASE,
    "aclrtGetSocName": """const char *{}() {{
        static __thread char name[64];
        const char *suffix = is_named_a_stand_in ? " (stand-in)" : "";
        snprintf(name, sizeof name, "%s%s", getenv("RIG_SOC") ?: "Ascend910B3", suffix);
        return name;
    }}""",
    "aclGetRecentErrMsg": 'const char *{}() {{ return "stand-in runtime"; }}',
    "aclrtGetDeviceCount": "int {}(unsigned *count) {{ *count = 1; return 0; }}",
    "aclrtSetDevice": "int {}() {{ device_is_set = 1; return 0; }}",
    # 107002 is "no context", which is what tells torch_npu to initialise.
    "aclrtGetDevice": "int {}(int *index) {{ return device_is_set ? *index = 0 : 107002; }}",
    "aclrtGetCurrentContext": "int {}(void **context) {{ *context = &device_is_set; return 0; }}",
    "aclrtQueryEventStatus": "int {}(void *event, int *done) {{ *done = 1; return 0; }}",
    "aclrtGetMemInfo": "int {}(int kind, size_t *free, size_t *all) {{ *free = *all = 1UL << 36; return 0; }}",
    "aclrtGetSysParamOpt": "int {}(int option, long *value) {{ *value = 0; return 0; }}",
    "aclGetCannAttribute": "int {}(int attribute, int *value) {{ *value = 1; return 0; }}",
    "aclGetCompileoptSize": 'size_t {}() {{ return sizeof "disable"; }}',
    "aclGetCompileopt": 'int {}(int option, char *value) {{ strcpy(value, "disable"); return 0; }}',
}
# The calls that a capture concerns. `ascend_capture` supplies `replay`.
CAPTURE_BODIES = {
    "aclmdlRICaptureBegin": """int {}(void *stream) {{
        if (capturing_stream) return STREAM_CAPTURED;
        capturing_stream = stream, capturing_thread = pthread_self(), is_invalidated = 0, captures++;
        return 0;
    }}""",
    "aclmdlRICaptureGetInfo": """int {}(void *stream, int *is_active, long *graph) {{
        *is_active = is_captured(stream);
        if (graph) *graph = captures;
        return 0;
    }}""",
    "aclmdlRICaptureEnd": """int {}(void *stream, long *graph) {{
        capturing_stream = 0, *graph = captures;
        return is_invalidated ? STREAM_CAPTURED : 0;
    }}""",
    "aclmdlRIExecuteAsync": "int {}(long graph) {{ return replay(graph); }}",
    "aclrtSynchronizeStream": WAIT_FOR_STREAM,
    "aclrtSynchronizeStreamWithTimeout": WAIT_FOR_STREAM,
    "aclrtSynchronizeDevice": WAIT_FOR_DEVICE,
    "aclrtSynchronizeDeviceWithTimeout": WAIT_FOR_DEVICE,
    "aclrtMemcpy": """int {}(void *to, size_t room, void *from, size_t size) {{
        if (is_capturing_thread()) return invalidate();
        memmove(to, from, size);
        return 0;
    }}""",
    # This one runs on torch_npu's launch thread, which does not survive an error. The capture's end reports it.
    "aclrtMemcpyAsync": """int {}(void *to, size_t room, void *from, size_t size, int kind, void *stream) {{
        if (!is_captured(stream)) memmove(to, from, size);
        else if (kind != DEVICE_TO_DEVICE) invalidate();
        return 0;
    }}""",
}
# torch_npu finds these by name while it runs, so `nm` does not list them.
LATE_BOUND = [
    "aclSetCompileopt",
    "aclmdlRICaptureThreadExchangeMode",
    "aclmdlRIDestroy",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtGetLastError",
    "aclrtPeekAtLastError",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamAttribute",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
]


def product():
    return PRODUCTS[os.environ.get("RIG_SOC", "Ascend910B3")]


def runtime_source(package):
    binaries = [*package.glob("_C*.so"), *(p for p in package.glob("lib/*.so") if "atb" not in p.name)]
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *binaries], text=True)
    wanted = re.findall(r" ((?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge)\w*)$", symbols, re.MULTILINE)
    bodies = dict.fromkeys([*wanted, *LATE_BOUND], SUCCEED) | BODIES | CAPTURE_BODIES
    return "\n".join([PRELUDE, *(body.format(name) for name, body in bodies.items())])


def operator_source(package):
    mentioned = re.findall(rb"aclnn[A-Z]\w+", (package / "lib/libtorch_npu.so").read_bytes())
    operators = {name.decode().removesuffix("GetWorkspaceSize") for name in mentioned}
    lines = [SUCCEED.format(name + suffix) for name in operators for suffix in ("", "GetWorkspaceSize")]
    for kind in ("Tensor", "TensorList", "Scalar", "ScalarList", "IntArray", "FloatArray", "BoolArray"):
        lines += [f'void *aclCreate{kind}() {{ return "{kind}"; }}', SUCCEED.format(f"aclDestroy{kind}")]
    return "\n".join(lines)


def build(folder):
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    sources = dict.fromkeys(["hccl", "ge_runner", "graph", "acl_tdt_channel"], "")
    sources |= dict.fromkeys(["ascendcl", "acl_op_compiler"], runtime_source(package))
    sources["opapi"] = operator_source(package)
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,lib{name}.so", "-o", folder / f"lib{name}.so"]
        subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
