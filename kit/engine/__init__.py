"""The model: planning its memory, loading it, sampling from it and differentiating it."""

import logging

# bitsandbytes reports, in red, a CPU kernel that the kit never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))
