"""The platform of the rig in `vllm_cpu`. vLLM imports it by name, in the middle of its own start."""

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps the piecewise compiler and the executor of CUDA and Ascend, which the CPU's platform would replace."""
        compilation = vllm_config.compilation_config
        kept = {name: getattr(compilation, name) for name in ("mode", "backend", "ir_enable_torch_wrap")}
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        vars(compilation).update(kept, compile_sizes=[])
        vllm_config.parallel_config.distributed_executor_backend = executor
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False  # interpreted kernels have nothing to warm

    @classmethod
    def get_pass_manager_cls(cls):
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

        FixFunctionalizationPass.__call__ = lambda self, graph: None  # it only rewrites calls to the CUDA kernels
        return super().get_pass_manager_cls()
