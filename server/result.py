"""What `predict` and `lookup` return."""

from collections.abc import Mapping

import numpy as np


class Result(dict[str, np.ndarray]):
    """Arrays by name, with the model version and the update sequence that answered."""

    def __init__(self, arrays: Mapping[str, np.ndarray], version: int, update_sequence: int = 0) -> None:
        super().__init__(arrays)
        self.version = version
        self.update_sequence = update_sequence
