"""Where torch work runs, and in which precision."""

import contextlib
from collections.abc import Iterator

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A CUDA graph would replay stale copies of the weights from autocast's cache.
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Undoes for a while the inference mode, autocast or default type that a caller may have set."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(best_device().type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


def seeded(seed: int) -> torch.Generator:
    """Random numbers are drawn on the CPU, so that every device sees the same ones."""
    return torch.Generator().manual_seed(seed)
