"""What the fork server of ranks on the pretend GPU imports first."""

from tests.support import pretend_gpu

pretend_gpu.install()
