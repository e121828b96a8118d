//! Tests the GEMM of BF16 activations by four-bit weights on sm_100 and sm_110. With many rows, a pass
//! decodes the weights for CUTLASS.

use half::bf16;
use prime_kernels::backend::Backend;
use prime_kernels::format::Format::{self, Bf16, Mxfp4, Nvfp4};
use prime_kernels::problem::{Gemm, Product};
use prime_kernels::registry::GpuPath;

use crate::assert_says;
use crate::cards::{Behavior, CARDS, Card, SM100, SM110};
use crate::gemms::gather;
use crate::problems::Problem;
use crate::runtime::{Launch, take_launches};
use crate::tensors::{Tensors, lowering};

fn problem(format: Format, sizes: &[usize], padding: usize, columns: usize) -> Problem<'_> {
    Problem { formats: [Bf16, format], product: Product::Forward { k: 288 }, sizes, padding, columns }
}

fn took_cutlass() -> bool {
    take_launches().iter().any(Launch::is_cutlass)
}

#[test]
fn only_many_rows_take_cutlass() {
    for (card, format) in [(SM100, Nvfp4), (SM110, Nvfp4), (SM100, Mxfp4)] {
        // An empty first group gives NVFP4 a global scale for each row (see `Tensors::operand`). With 256
        // columns one launch decodes all its experts, and with 328 or 72 each expert takes a launch.
        for (sizes, columns) in
            [(&[0, 300, 97], 256), (&[0, 300, 97], 328), (&[300, 0, 97], 256), (&[300, 0, 97], 72)]
        {
            problem(format, sizes, 3, columns).compare_with_cpu(card.backend()).unwrap();
            assert!(took_cutlass());
        }
        problem(format, &[300, 0, 97], 3, 256).compare_with(card.backend(), gather).unwrap();
        assert!(took_cutlass());
        problem(format, &[300, 0, 84], 0, 256).compare_with_cpu(card.backend()).unwrap();
        assert!(!took_cutlass());
    }
}

/// The sums are not exact here and the global scales are not powers of two, so any difference in the order of
/// the roundings can change the bits.
#[test]
fn both_ways_round_alike() {
    let bits = |format, backend: Backend| {
        let (problem, mut tensors) = (problem(format, &[0, 300, 97], 0, 136), Tensors::default());
        let mut gemm = problem.gemm(&mut tensors);
        gemm.a.data =
            tensors.bf16(397 * 288, |random, _| (random.f32() - 0.5) * 2f32.powi(random.i32(-12..12)));
        gemm.b.global_scales = tensors.input(3 * 136, |random, _| (0.01 + random.f32()).to_le_bytes());
        // SAFETY: the shape gave each tensor its size.
        unsafe { lowering(backend).gemm(gemm, false) }.unwrap();
        (tensors.results().remove(0).into_iter().map(bf16::from_f32).collect::<Vec<_>>(), took_cutlass())
    };
    for format in [Nvfp4, Mxfp4] {
        let ((decoded, is_cutlass), (portable, _)) =
            (bits(format, SM100.backend()), bits(format, SM100.backend_on(GpuPath::Sm80)));
        assert!(is_cutlass && decoded == portable && decoded.iter().all(|value| value.is_normal()));
    }
}

#[test]
fn a_gpu_whose_two_kernels_round_differently_keeps_to_the_portable_one() {
    let card: Card = *CARDS.iter().find(|card| card.behavior == Behavior::RoundsBf16Differently).unwrap();
    let mut lowering = lowering(card.backend());
    assert_says(
        &lowering.check_gemms().unwrap().unwrap(),
        &["portable kernel at every batch size", "differ"],
    );
    assert_eq!((lowering.check_gemms().unwrap(), lowering.queue.backend.name()), (None, "sm100"));
    take_launches();
    for format in [Nvfp4, Mxfp4] {
        let mut tensors = Tensors::default();
        let gemm: Gemm = problem(format, &[300, 0, 97], 3, 256).gemm(&mut tensors);
        // SAFETY: the shape gave each tensor its size.
        unsafe { lowering.gemm(gemm, false) }.unwrap();
        assert!(!took_cutlass());
    }
}
