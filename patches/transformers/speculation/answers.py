"""The tokens of a speculative call, on the host. Rows run ahead of each other, but the caller sees whole columns.

So a streamer and a stopping criterion are called just as in plain decoding, once every row has reached their column.
What a row has made beyond the column at which a criterion ends it is dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel._internal import send
from accel.patches.transformers.speculation.choosing import NO_TOKEN, is_stock


class Answers:
    """`options` are those of the loop."""

    def __init__(self, prompts: Tensor, options: Mapping[str, Any]) -> None:
        config, self._criteria = options["generation_config"], options["stopping_criteria"]
        self._prompts, self._streamer = prompts, options.get("streamer")
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.is_running = [True] * len(prompts)
        self.columns = 0
        """How many the caller has seen."""
        # Without a token to pad with, stock shows what a finished row goes on to generate.
        self._pads = any(hasattr(each, "eos_token_id") for each in self._criteria)
        self._pad = int(config._pad_token_tensor) if self._pads else 0
        self._has_finished = [False] * len(prompts)
        self._ends: set[int] = set()
        self._most = float("inf")
        self.has_other_criteria = not is_stock(self._criteria, {"StoppingCriteriaList"})
        for each in self._criteria:
            if is_stock(each, {"EosTokenCriteria"}):
                self._ends.update(each.eos_token_id.flatten().tolist())
            elif is_stock(each, {"MaxLengthCriteria"}):
                self._most = min(self._most, each.max_length - prompts.shape[1])
            else:
                self.has_other_criteria = True
        wanted = [name for name in ("scores", "logits") if getattr(config, f"output_{name}")]
        self._by_row: dict[str, list[list[Tensor]]] = {name: [[] for _ in prompts] for name in wanted}
        if not config.return_dict_in_generate:
            self._by_row.clear()
        self.outputs: dict[str, tuple[Tensor, ...]] = dict.fromkeys(self._by_row, ())
        """The scores and the logits of each column, as far as they are asked for."""

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.tokens))

    def tokens_to_go(self) -> float:
        return self._most - min(len(row) for row, goes_on in zip(self.tokens, self.is_running, strict=True) if goes_on)

    def extend(self, new: Sequence[Sequence[int]], **outputs: Tensor) -> None:
        """With some tokens for each row, of which it takes those up to its end. `outputs` have a vector for each."""
        for row, tokens in enumerate(new):
            for depth, token in enumerate(tokens):
                if not self.is_running[row]:
                    break
                if token == NO_TOKEN:
                    raise RuntimeError("the logits processors have left no token to sample")
                self.tokens[row].append(token)
                self.is_running[row] = token not in self._ends and len(self.tokens[row]) < self._most
                for name, rows in self._by_row.items():
                    rows[row].append(outputs[name][row, depth])
        while self._has_another_column():
            self._show_a_column()

    def _has_another_column(self) -> bool:
        has_it = [len(row) > self.columns for row in self.tokens]
        return any(has_it) and all(has or not goes_on for has, goes_on in zip(has_it, self.is_running, strict=True))

    def _show_a_column(self) -> None:
        for name, rows in self._by_row.items():
            earlier = self.outputs[name]  # whose last a finished row repeats
            vectors = [row.pop(0) if row else earlier[-1][number] for number, row in enumerate(rows)]
            self.outputs[name] = (*earlier, torch.stack(vectors))
        column, self.columns = self.columns, self.columns + 1
        if self.has_other_criteria:
            self._finish(self._criteria(self.sequences(), self.outputs.get("scores")).tolist())
        if self._streamer is not None:
            tokens = [row[column] if len(row) > column else self._pad for row in self.tokens]
            self._streamer.put(torch.tensor(tokens, device="cpu"))

    def _finish(self, are_done: Sequence[bool]) -> None:
        self._has_finished = list(map(max, self._has_finished, are_done))
        for row, has_finished in enumerate(self._has_finished):
            if has_finished and (self._pads or all(self._has_finished)):
                self.is_running[row] = False
                del self.tokens[row][self.columns :]
                for rows in self._by_row.values():
                    rows[row].clear()

    def sequences(self, columns: int | None = None) -> Tensor:
        """The prompts and so many columns of the answers, or else those that are shown."""
        columns = self.columns if columns is None else columns
        rows = [row[:columns] + [self._pad] * (columns - len(row)) for row in self.tokens]
        answers = torch.tensor(rows, dtype=torch.long, device="cpu")
        return torch.cat([self._prompts, send(answers, self._prompts.device)], 1)
