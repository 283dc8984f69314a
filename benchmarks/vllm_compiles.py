"""Counts the Triton kernels that vLLM's worker compiles. Its log names each kernel once, however often it recompiles.

gpt-oss's routing is compiled for each multiple of 32 tokens in a step. Those sizes change from pass to pass, since vLLM
takes its first steps while requests still arrive.
"""

from triton import knobs

compiled: list[str] = []
# vLLM's own monitor replaces this hook after its warm-up, and goes on calling it.
knobs.runtime.jit_post_compile_hook = lambda key, **_: compiled.append(key)


class Extension:
    """Named as `worker_extension_cls`, it gives its method to vLLM's worker."""

    def count_compiles(self) -> int:
        return len(compiled)
