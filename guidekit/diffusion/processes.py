"""The processes, by the names that models and plugins know them by."""

from guidekit.diffusion.continuous.process import Continuous
from guidekit.diffusion.masked.process import Masked
from guidekit.diffusion.process import Process
from guidekit.diffusion.uniform.process import Uniform

PROCESSES: dict[str, type[Process]] = {
    process.name: process for process in (Continuous, Masked, Uniform)
}
