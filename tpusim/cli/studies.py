"""What `tpusim run` can add to a run: other formats, and a recording of an MXU."""

from dataclasses import dataclass
from pathlib import Path

import tpusim
from tpusim.cli.program_arguments import Loaded
from tpusim.errors import Error
from tpusim.io.outputs import require_writable


@dataclass(frozen=True)
class Studies:
    compare_dtypes: bool
    vcd: Path | None
    animation: Path | None

    def require_possible(self, timing_only: bool) -> None:
        for name, given in vars(self).items():
            if given and timing_only:
                raise Error(
                    f"--{name.replace('_', '-')} needs the values, which --timing-only skips; "
                    "leave one of them out"
                )
        for path, suffix in ((self.vcd, ".vcd"), (self.animation, ".gif")):
            if path:
                require_writable(path, [suffix])

    def record(self, loaded: Loaded, flops: int) -> None:
        if not (self.vcd or self.animation):
            return
        if not flops:
            raise Error("the program does not use the MXUs; leave out --vcd and --animation")
        program, arguments, options, _ = loaded
        recording = tpusim.record_array(tpusim.debug(program, *arguments, **options))
        if self.vcd:
            recording.save_vcd(self.vcd)
        if self.animation:
            recording.save_animation(self.animation)
