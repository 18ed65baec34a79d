"""All that the built-in patches use of the core, beyond `accel.plugin` and `accel.ops`. None of it is public."""

# ruff: noqa: F401

from accel._adapters import (
    ActiveAdapter,
    Layer,
    any_is_adapted,
    has_a_base,
    is_fusible,
    lent,
    project_adapted,
    project_gated,
    project_together,
    readers,
    unlike_its_input,
)
from accel._api import _vllm as vllm_workers
from accel._api._patch_all import status
from accel._api._status import Status
from accel._context import current, entered, note_on, with_note
from accel._dflash._draft import DFlashDraft, require_fit
from accel._dispatch._compile import source_digest, why_no_graph_break
from accel._dispatch._conditions import PLAIN_TYPES, can_read, capture, transform
from accel._dispatch._route import has_kernel
from accel._dispatch._select import switched_off
from accel._graph import Graph, alone, graphs_for, layout_of, using
from accel._guards._bare import runs_a_replacement, why_not_dense, why_not_float, why_not_plain_float, why_not_readable
from accel._guards._code import Entries, Name, SkippedCode
from accel._guards._edits import Closing, safe_to_save
from accel._guards._gathering import gathered, is_partitioned
from accel._guards._modules import has_forward_of, is_container, trusted_base, why_computed, why_not_all_tolerated
from accel._guards._recompute import as_in_forward, keeping_answers
from accel._guards._replacements import know
from accel._guards._source import (
    Superseded,
    as_function,
    code_objects,
    definition,
    helpers_of,
    locate,
    replaced_by,
    require_known,
    statements,
    stock_class,
    stock_code,
)
from accel._guards._trust import POLICIES, Policy, author_of, declare_dependencies, is_trusted, package_of
from accel._loss._factors import Factors, factors_of
from accel._loss._head import checked_labels, losses_of, summed_loss, token_losses
from accel._loss._labels import Labels
from accel._loss._scores import scores, why_not_scored
from accel._models import _mrope as mrope
from accel._models._blank import blank_image
from accel._models._families import FAMILIES, Family
from accel._models._mtp_checkpoint import declared_layers, keep, kept_tensors, mtp_family, unquantised
from accel._models._mtp_head import head_input, loaded_head, place_of
from accel._mtp._training import SETTINGS, attached_head, with_head_loss
from accel._pixels import StockPixels, decode_pixels, encode_pixels, has_encoded_width, why_not_bytes
from accel._registry._casts import KeptCasts, kept_cast
from accel._registry._changes import assign
from accel._registry._discovery import registry
from accel._registry._hooks import Groundwork
from accel._registry._op import FLOATS, at_least_float32, autocast, is_autocasting, matmul_dtype
from accel._report._record import Model, note_run, record
from accel._report._refusal import HARMLESS, refusal_in
from accel._splicing._hidden import note_hidden_methods
from accel._splicing._patching import applied, is_on, requested, variable, why_skipped
from accel._splicing._pattern import callee, callees, calls, nodes
from accel._splicing._probe import Draws, Probe, Results
from accel._splicing._reliance import require_confined, require_no_effects, require_statements
from accel._splicing._verbs import contains
from accel._store import HOST, Store, allowance, held, make_room, shrink
from accel._support._log import rank, warn_once
from accel._support._memory import free_memory
from accel._support._runtime import send, synchronize
from accel._support._signals import raise_if_interruption
from accel.flops._count import head_dim, text_weights
