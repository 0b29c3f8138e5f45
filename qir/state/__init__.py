"""Models that carry state from one step to the next. See docs/streaming.md."""

from qir.state.bodies import loop_data, loops, set_body
from qir.state.playing import Played, play, with_state
from qir.state.tying import state_pairs, suggestion, tie
