//! Compares a whole expert layer's forward pass, from the sort to the combine, with the CPU's.

use prime_kernels::format::Format::{self, Bf16, Mxfp4, Mxfp8, Nvfp4, RoundedNvfp4};
use prime_kernels::format::activation::Activation;
use prime_kernels::format::{DType, nvfp4};
use prime_kernels::problem::{Layer, LayerShape, Layout, OperandViews, Rows};

use crate::cards::Card;
use crate::on_each_blackwell;
use crate::tensors::{Match, compare_with_cpu, view};

const EXPERTS: usize = 4;
const TOP_K: usize = 2;
const HIDDEN: usize = 160;
const INNER: usize = 128;

/// The layer uses ReLU², which needs no approximate function. So both back ends quantize the same
/// activations, and get the same codes.
fn shape(tokens: usize, [rows, weights]: [Format; 2]) -> LayerShape {
    let data = [&[tokens, HIDDEN][..], &[EXPERTS, HIDDEN, INNER], &[EXPERTS, INNER, HIDDEN]]
        .map(|shape| view(DType::Bf16, shape));
    let [x, up, down] = data.each_ref().map(|data| OperandViews {
        format: Bf16,
        data,
        block_scales: None,
        global_scales: None,
    });
    let ids = view(DType::I32, &[tokens, TOP_K]);
    let mut shape =
        LayerShape::new(&x, [(up, true), (down, true)], &ids, Activation::Relu2, Bf16, true).unwrap();
    shape.gemms.iter_mut().for_each(|gemm| (gemm.a, gemm.b) = (rows, weights));
    shape
}

on_each_blackwell!(a_rollout);
fn a_rollout(card: Card) {
    // On sm_100 and sm_110, MXFP4 by MXFP8 takes a portable kernel for the first GEMM's K, and CUTLASS's for
    // the second's.
    let mixed = [[Bf16, Nvfp4], [Bf16, Mxfp4], [Mxfp8, RoundedNvfp4], [Mxfp8, Mxfp4]];
    for formats in [[Nvfp4; 2], [Mxfp8; 2], [Bf16; 2]].into_iter().chain(mixed) {
        for tokens in [1, 13, 300] {
            let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
                let shape = shape(tokens, formats);
                let x =
                    Layout { format: Bf16, rows: Rows::Grouped { groups: 1, rows: tokens }, width: HIDDEN };
                // A token's two experts differ, and the last expert has no token.
                let id = |slot: usize| (slot / TOP_K * 5 / 4 + slot % TOP_K) % (EXPERTS - 1);
                let layer = Layer {
                    shape,
                    x: tensors.operand(x, &[tokens]),
                    weights: shape.gemms.map(|gemm| tensors.operand(gemm.layouts()[1], &[tokens])),
                    biases: [INNER, HIDDEN].map(|width| tensors.eighths(EXPERTS * width)),
                    lora: [None; 2],
                    adapters: None,
                    topk_ids: tensors.input(tokens * TOP_K, |_, slot| (id(slot) as i32).to_le_bytes()),
                    topk_weights: tensors.powers_of_two(tokens * TOP_K),
                    recipe: nvfp4::Recipe::new(false, "flashinfer", 448, "mae").unwrap(),
                };
                let out = tensors.output(tokens * HIDDEN, Match::Closely);
                // SAFETY: the shape gave each tensor its size.
                unsafe { lowering.layer(&layer, || Ok(out)) }
            });
            outcome.unwrap_or_else(|error| panic!("{formats:?}, {tokens} tokens: {error}"));
        }
    }
}
