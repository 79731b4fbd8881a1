"""An emulator for the assembly that Triton emits for AMD's CDNA and RDNA 3 GPUs. It needs g++.

`device` hands sluicedb's launches to a `program`. That has the `assembler` turn each line into `steps`, whose bodies
are C++, by way of `scalar`, `vector`, `cross_lane` and `memory`. `library` compiles those on top of the headers in
`native/`. An instruction or modifier that is not known raises NotImplementedError. Most new ones need only a line in
`semantics`. docs/hardware.md says what is modelled and what is not.
"""

FAMILIES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151")
