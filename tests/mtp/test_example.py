"""The example checks its own answers and its tokens a round."""

import pytest
from transformers import GenerationConfig

from helpers import TESTS, run_python


@pytest.mark.on_demand
@pytest.mark.skipif(not hasattr(GenerationConfig(), "use_mtp"), reason="this release has no use_mtp")
def test_a_trained_head_drafts_what_the_model_reads():
    out, _ = run_python(f"import sys; sys.path.insert(0, {str(TESTS.parent / 'examples')!r}); import mtp; mtp.main()")
    assert "tokens a round" in out
