"""The passes, in the order in which they run. Each takes a graph and a target, and returns an equal graph."""

from collections.abc import Callable

from opdock.graph.ir.nodes import Graph
from opdock.graph.passes.activations import match_activations
from opdock.graph.passes.attention import choose_attention_layouts, match_attention
from opdock.graph.passes.caches import copy_appended_rows, update_caches_in_place
from opdock.graph.passes.concatenations import convolve_concatenated_parts
from opdock.graph.passes.duplicates import drop_identities, merge_duplicates
from opdock.graph.passes.elementwise import fuse_elementwise
from opdock.graph.passes.epilogues import fuse_epilogues
from opdock.graph.passes.layouts import assign_image_layouts, simplify_transposes
from opdock.graph.passes.normalisations import match_normalisations
from opdock.graph.passes.overrides import protect_overrides
from opdock.graph.passes.padding import fold_padding
from opdock.graph.passes.precision import widen_attention, widen_sums_of_squares
from opdock.graph.passes.quantised_products import match_quantised_products, quantise_activations_for_speed
from opdock.graph.passes.requantisation import (
    fuse_requantisation,
    make_activations_unsigned,
    spell_out_quantisation,
)
from opdock.graph.passes.rotary import match_rotary_embeddings
from opdock.graph.passes.tables import narrow_exact_tables
from opdock.graph.passes.target import Target

Pass = Callable[[Graph, Target], Graph]

PASSES: tuple[Pass, ...] = (
    protect_overrides,
    widen_attention,
    match_normalisations,
    match_activations,  # before the epilogues, since a product looks shared until its GELU is one node
    match_rotary_embeddings,
    match_attention,
    update_caches_in_place,
    choose_attention_layouts,
    make_activations_unsigned,
    match_quantised_products,
    protect_overrides,  # again, since an operator that was just matched may be one
    widen_sums_of_squares,  # only now, since it would hide a normalisation
    quantise_activations_for_speed,
    fold_padding,
    fuse_epilogues,
    fuse_requantisation,
    spell_out_quantisation,
    convolve_concatenated_parts,  # after the epilogues, which it hands to the last part
    assign_image_layouts,
    drop_identities,
    simplify_transposes,
    narrow_exact_tables,
    merge_duplicates,
    fuse_elementwise,  # late, since no pattern looks inside a fused node
    copy_appended_rows,
)
FORMULA_PASSES: tuple[Pass, ...] = (protect_overrides, widen_attention, widen_sums_of_squares)
"""These fuse nothing, and only keep steps as wide as the fused operators do."""
