"""The errors that users are meant to read."""


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""


class ReconstructionError(InputError):
    """The images are readable, but support no trustworthy reconstruction."""


class NoParticlesError(InputError):
    """A frame shows no particles to measure a rig on."""


class NoMatchError(ReconstructionError):
    """Two frames show no common pattern of particles."""


class OtherResultsError(InputError):
    """A folder holds results of other settings or inputs."""


class FramesFailedError(InputError):
    """Some frames of a run failed. The others are finished and saved."""
