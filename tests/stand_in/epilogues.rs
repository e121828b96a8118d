//! The epilogues that sm_100 and sm_110 fuse into CUTLASS's kernel. Each must match the CPU, and must have
//! the same bits as the separate pass.

use prime_kernels::format::Format::{Bf16, Mxfp4, Mxfp8, Nvfp4};
use prime_kernels::format::activation::Activation;
use prime_kernels::problem::{Address, Gemm, Job, Product};

use crate::cards::{Card, SM100, SM110};
use crate::gemms::{activate, differentiate};
use crate::problems::Problem;
use crate::runtime::take_launches;
use crate::tensors::{Tensors, lowering};

/// The rows of each group, and the rows of padding after them. In a forward product, the first three routings
/// get CUTLASS's tiles of 64, 128 and 256 rows.
const ROUTINGS: [(&[usize], usize); 4] =
    [(&[3, 0, 70, 1, 0, 33], 5), (&[0, 129, 64, 90], 0), (&[0, 301, 97], 11), (&[0, 0], 9)];
const K: usize = 96;
const ACTIVATIONS: [Activation; 9] = [
    Activation::SwiGlu,
    Activation::ClampedSwiGlu { gate_limit: 3., silu_limit: 2.5, up_limit: 2., slope: 1.702, offset: 1. },
    Activation::CappedSwiGlu { gate_limit: 3., up_limit: 2. },
    Activation::GeGlu,
    Activation::TanhGeGlu,
    Activation::Relu2,
    Activation::Identity,
    Activation::Gelu,
    Activation::TanhGelu,
];

/// Checks one GEMM with the epilogue that `add` gives it, and returns whether the kernel fused the epilogue.
fn check(card: Card, problem: Problem, add: impl Fn(&mut Gemm, &mut Tensors)) -> bool {
    take_launches();
    problem.compare_with(card.backend(), &add).unwrap();
    let is_fused = !take_launches().iter().any(|launch| launch.kernel.contains("epilogue_rows"));
    let [together, apart] = [false, true].map(|is_apart| {
        let (mut tensors, lowering) = (Tensors::default(), lowering(card.backend()));
        let mut gemm = problem.gemm(&mut tensors);
        let (result, offsets, shape) = (gemm.out, gemm.offsets, gemm.shape);
        add(&mut gemm, &mut tensors);
        // The fused run gets no `out`, so that the kernel has to store the epilogue's outputs alone.
        gemm.out = if is_apart { result } else { Address::default() };
        let pass = gemm.epilogue.take_if(|_| is_apart);
        // SAFETY: the shape gave each tensor its size.
        unsafe {
            lowering.gemm(gemm, false).unwrap();
            if let Some(epilogue) = pass {
                let job = Job::Epilogue { epilogue, groups: shape.groups, rows: shape.rows, offsets, result };
                lowering.run(&job).unwrap();
            }
        }
        let bits = |values: Vec<f32>| values.into_iter().map(f32::to_bits).collect::<Vec<_>>();
        tensors.results().into_iter().skip(1).map(bits).collect::<Vec<_>>()
    });
    assert!(together == apart, "{problem:?} has other bits when it is fused");
    is_fused
}

fn activations(card: Card) {
    let forward = |format, (sizes, padding), columns| Problem {
        formats: [format; 2],
        product: Product::Forward { k: K },
        sizes,
        padding,
        columns,
    };
    let is_fused =
        |problem, activation| check(card, problem, |gemm, tensors| activate(gemm, tensors, activation));
    for format in [Nvfp4, Mxfp8, Bf16] {
        for routing in ROUTINGS {
            assert!(is_fused(forward(format, routing, 1024), Activation::SwiGlu));
            assert!(is_fused(forward(format, routing, 328), Activation::Relu2));
        }
    }
    // A gate is paired with its up projection only in whole tiles: 128 columns for few rows, and otherwise
    // 256.
    let widths = [(0, 384), (0, 200), (2, 384)];
    let fused =
        widths.map(|(tile, width)| is_fused(forward(Bf16, ROUTINGS[tile], 2 * width), Activation::SwiGlu));
    assert_eq!(fused, [true, false, false]);
    for activation in ACTIVATIONS {
        assert!(is_fused(forward(Mxfp8, ROUTINGS[0], 256), activation), "{activation:?}");
    }
    for routing in ROUTINGS {
        let (formats, product) = ([Mxfp8, Mxfp4], Product::Forward { k: 128 });
        assert!(is_fused(Problem { formats, product, ..forward(Mxfp8, routing, 512) }, Activation::SwiGlu));
    }
    for format in [Nvfp4, Mxfp4] {
        let decoded = Problem { formats: [Bf16, format], ..forward(Bf16, ROUTINGS[2], 512) };
        assert!(is_fused(decoded, Activation::SwiGlu));
    }
}

fn derivatives(card: Card) {
    // MXFP8's input gradient is a forward product, by the transposed weights.
    for (format, product) in [(Mxfp8, Product::Forward { k: K }), (Bf16, Product::InputGradient { k: K })] {
        let problem =
            |(sizes, padding), columns| Problem { formats: [format; 2], product, sizes, padding, columns };
        for (tile, routing) in ROUTINGS.into_iter().enumerate() {
            let fused = check(card, problem(routing, 328), |gemm, tensors| {
                differentiate(gemm, tensors, Activation::SwiGlu);
            });
            assert_eq!(fused, format == Bf16 || tile == 2);
        }
        for activation in ACTIVATIONS.into_iter().filter(|&activation| activation != Activation::Identity) {
            assert!(check(card, problem((&[140], 0), 136), |gemm, tensors| {
                differentiate(gemm, tensors, activation);
                let used = tensors.eighths(gemm.shape.rows * gemm.shape.columns);
                gemm.epilogue
                    .iter_mut()
                    .flat_map(|epilogue| &mut epilogue.backward)
                    .for_each(|saved| saved.used = used);
            }));
        }
    }
}

#[test]
fn activations_on_sm100() {
    activations(SM100);
}

#[test]
fn activations_on_sm110() {
    activations(SM110);
}

#[test]
fn derivatives_on_sm100() {
    derivatives(SM100);
}

#[test]
fn derivatives_on_sm110() {
    derivatives(SM110);
}

#[test]
fn wrong_offsets_fill_a_fused_activation_with_nan() {
    let (sizes, padding) = ROUTINGS[0];
    let problem =
        Problem { formats: [Bf16; 2], product: Product::Forward { k: K }, sizes, padding, columns: 256 };
    let mut tensors = Tensors::default();
    let mut gemm = problem.gemm(&mut tensors);
    activate(&mut gemm, &mut tensors, Activation::SwiGlu);
    // SAFETY: the shape gave each tensor its size. The first call leaves numbers for the second to overwrite.
    unsafe {
        lowering(SM100.backend()).gemm(gemm, false).unwrap();
        gemm.offsets = tensors.offsets(&[3, 0, 700, 1, 0, 33]);
        lowering(SM100.backend()).gemm(gemm, false).unwrap();
    }
    assert!(tensors.results().concat().iter().all(|value| value.is_nan()));
}
