//! Compares the bytes of the quantizers, which use Blackwell's conversion instructions, with the CPU's.

use fastrand::Rng;
use prime_kernels::format::DType;
use prime_kernels::format::Format::{Mxfp4, Mxfp8, Nvfp4, RoundedNvfp4};
use prime_kernels::format::mxfp8::{Rebase, Recipe as Mxfp8Recipe};
use prime_kernels::format::nvfp4::{Arithmetic, Recipe, Scales};
use prime_kernels::problem::{Address, Job, Layout, Mxfp8Rows, RmsNorm, Rows, RowsShape, Values};

use crate::cards::Card;
use crate::tensors::{Match, Tensors, compare_with_cpu, view};
use crate::{assert_launched_all, on_each_blackwell};

const SIZES: [usize; 5] = [3, 0, 130, 1, 0];
const ACTIVATIONS: Rows = Rows::Grouped { groups: SIZES.len(), rows: 139 };
const WEIGHTS: Rows = Rows::Experts { experts: 2, rows: 136 };

pub fn nvfp4_recipes() -> impl Iterator<Item = Recipe> {
    let all = ["flashinfer", "flashinfer-exact", "prime"].into_iter().flat_map(|arithmetic| {
        [(false, 448, "mae"), (true, 448, "mae"), (true, 256, "mse")]
            .map(|(four_over_six, bound, error)| Recipe::new(four_over_six, arithmetic, bound, error))
    });
    // Not every arithmetic allows every setting, so this drops the recipes that are errors.
    all.flatten()
}

/// Makes a quantizer's input. Some rows are zero, some have values halfway between two E2M1 codes, and in the
/// rest the blocks differ widely in size.
fn values(layout: Layout, tensors: &mut Tensors) -> Values {
    let value = |random: &mut Rng, index: usize| match (index / layout.width % 8, index % 16) {
        (0, _) => 0.,
        (1, 0) => 6.,
        (1, _) => f32::from(random.i8(-24..=24)) / 4.,
        _ => (random.f32() - 0.5) * 2f32.powi((index / 16 % 23) as i32 - 14),
    };
    let offsets = if matches!(layout.rows, Rows::Grouped { .. }) {
        tensors.offsets(&SIZES)
    } else {
        Address::default()
    };
    Values::new(layout, offsets, tensors.bf16(layout.rows.total() * layout.width, value))
}

on_each_blackwell!(nvfp4);
fn nvfp4(card: Card) {
    let search = |rounds| Recipe {
        arithmetic: Arithmetic::FlashInfer,
        scales: Scales::Search { rounds },
        inf_is_nan: false,
    };
    let of_activations =
        nvfp4_recipes().flat_map(|recipe| [96, 1056].map(|width| (ACTIVATIONS, width, recipe, false)));
    // The refill of a cache has kernels of its own, which first read a flag.
    let of_weights = nvfp4_recipes()
        .chain([false, true].map(search))
        .flat_map(|recipe| [false, true].map(|refills| (WEIGHTS, 160, recipe, refills)));
    // A row of this width does not fit a thread block's registers, so the kernel reads it twice.
    let of_long_rows =
        nvfp4_recipes().map(|recipe| (Rows::Grouped { groups: 1, rows: 3 }, (1 << 15) + 32, recipe, false));
    for (rows, width, recipe, refills) in of_activations.chain(of_weights).chain(of_long_rows) {
        let layout = Layout { format: Nvfp4, rows, width };
        let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
            let only_if = tensors.input(refills.into(), |_, _| 1i32.to_le_bytes());
            let (values, out) =
                (Values { only_if, ..values(layout, tensors) }, tensors.quantized_output(layout));
            // SAFETY: the layout gave each tensor its size.
            unsafe { lowering.quantize_nvfp4(values, out, recipe) }
        });
        outcome.unwrap_or_else(|error| panic!("{layout:?}, {recipe:?}: {error}"));
    }
    assert_launched_all(card, |name| name.contains("quantize_") && name.contains("prime_kernels5nvfp4"));
}

on_each_blackwell!(mxfp4);
fn mxfp4(card: Card) {
    let layout = Layout { format: Mxfp4, rows: WEIGHTS, width: 160 };
    // The second input has any bits of BF16. Neighbours share their exponent's top bits, so that a block has
    // many codes. Some blocks are subnormal, and some hold Inf or NaN.
    for has_any_bits in [false, true] {
        let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
            let (mut values, out) = (values(layout, tensors), tensors.quantized_output(layout));
            if has_any_bits {
                values.bf16 = tensors.input(layout.rows.total() * layout.width, |random, index| {
                    (random.u16(..) & 0x80FF | ((index / 32 % 128) as u16 * 0x100)).to_le_bytes()
                });
            }
            // SAFETY: the layout gave each tensor its size.
            unsafe { lowering.run(&Job::QuantizeMxfp4 { values, out }) }
        });
        outcome.unwrap();
    }
    assert_launched_all(card, |name| name.contains("quantize_") && name.contains("prime_kernels5mxfp4"));
}

on_each_blackwell!(four_bit_weights_to_mxfp8);
fn four_bit_weights_to_mxfp8(card: Card) {
    for format in [Nvfp4, RoundedNvfp4, Mxfp4] {
        let layout = Layout { format, rows: Rows::Experts { experts: 2, rows: 160 }, width: 288 };
        let transposed = Layout { format: Mxfp8, ..layout }.transposed();
        // A square of similar scales gets one scale on a GPU, so there only its values are the CPU's.
        for has_any_scales in [false, true] {
            let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
                let (mut source, mut uncompared) =
                    (tensors.operand(layout, &[usize::from(has_any_scales)]), Tensors::default());
                if has_any_scales {
                    source.block_scales = tensors.any_scales(layout);
                }
                let out =
                    if has_any_scales { &mut *tensors } else { &mut uncompared }.quantized_output(transposed);
                let (recipe, null) =
                    (Mxfp8Recipe { rebase: Rebase::Never, inf_is_nan: true }, Address::default());
                let bf16 = tensors.output(transposed.rows.total() * transposed.width, Match::Exactly);
                // SAFETY: the layouts gave each tensor its size.
                unsafe {
                    lowering.requantize_weights(source, layout, out, recipe, null)?;
                    lowering
                        .run(&Job::Dequantize { source: out, values: Values::new(transposed, null, bf16) })
                }
            });
            outcome.unwrap_or_else(|error| panic!("{format:?}, any scales: {has_any_scales}: {error}"));
        }
    }
}

on_each_blackwell!(mxfp8);
fn mxfp8(card: Card) {
    for rows in [ACTIVATIONS, WEIGHTS] {
        for wanted in [[true, false], [false, true], [true, true]] {
            let layout = Layout { format: Mxfp8, rows, width: 160 };
            let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
                let layouts = [layout, layout.transposed()];
                let forms = [0, 1].map(|form| wanted[form].then(|| tensors.quantized_output(layouts[form])));
                // SAFETY: the layouts gave each tensor its size.
                unsafe { lowering.quantize_mxfp8(values(layout, tensors), None, forms, true) }
            });
            outcome.unwrap_or_else(|error| panic!("{layout:?}, {wanted:?}: {error}"));
        }
    }
}

on_each_blackwell!(mxfp8_with_plain_scales);
fn mxfp8_with_plain_scales(card: Card) {
    let shape = RowsShape::of_values(&view(DType::Bf16, &[139, 160])).unwrap();
    let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
        let values = values(Layout { format: Mxfp8, rows: ACTIVATIONS, width: shape.width }, tensors).bf16;
        let [codes, scales] =
            [shape.rows * shape.width, shape.blocks()].map(|count| tensors.output(count, Match::Bytes));
        let tensor = Mxfp8Rows { shape, values, codes, scales };
        // SAFETY: the shape gave each tensor its size.
        unsafe { lowering.run(&Job::ConvertMxfp8Rows { tensor, quantize: true }) }
    });
    outcome.unwrap();
}

on_each_blackwell!(after_an_rmsnorm);
fn after_an_rmsnorm(card: Card) {
    for (format, recipe) in
        nvfp4_recipes().map(|recipe| (Nvfp4, recipe)).chain(nvfp4_recipes().take(1).map(|own| (Mxfp8, own)))
    {
        let layout = Layout { format, rows: Rows::Grouped { groups: 1, rows: 37 }, width: 288 };
        let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
            let count = layout.rows.total() * layout.width;
            let job = RmsNorm {
                layout,
                input: values(layout, tensors).bf16,
                residual: tensors.eighths(count),
                weight: tensors.eighths(layout.width),
                sum: tensors.output(count, Match::Exactly),
                out: tensors.quantized_output(layout),
                recipe,
                epsilon: 1e-6,
            };
            // SAFETY: the layout gave each tensor its size.
            unsafe { lowering.run(&Job::RmsNorm(job)) }
        });
        outcome.unwrap_or_else(|error| panic!("{format:?}, {recipe:?}: {error}"));
    }
}

on_each_blackwell!(dequantizing);
fn dequantizing(card: Card) {
    for (format, rows) in [(Nvfp4, ACTIVATIONS), (Nvfp4, WEIGHTS), (Mxfp8, WEIGHTS), (Mxfp4, WEIGHTS)] {
        let layout = Layout { format, rows, width: 160 };
        let outcome = compare_with_cpu(card.backend(), |lowering, tensors| {
            let mut source = tensors.operand(layout, &SIZES);
            if format == Mxfp4 {
                source.block_scales = tensors.any_scales(layout);
            }
            let bf16 = tensors.output(layout.rows.total() * layout.width, Match::Exactly);
            // SAFETY: the layout gave each tensor its size.
            unsafe {
                lowering.run(&Job::Dequantize { source, values: Values { bf16, ..values(layout, tensors) } })
            }
        });
        outcome.unwrap_or_else(|error| panic!("{layout:?}: {error}"));
    }
}
