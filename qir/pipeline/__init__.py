"""Pipelines: their text and TOML forms, and running them. For passes that run other passes."""

from qir.files import FOLDER, WEIGHTS, check_writable, protect
from qir.options import Size, options_of
from qir.pipeline.config import format_config
from qir.pipeline.plan import DEFAULTS, Step, plan, spell_component
from qir.pipeline.run import run_pipeline
