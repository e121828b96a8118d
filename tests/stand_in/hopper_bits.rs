//! The interpreter must give the bits that a real GPU gives, where the sums are exact.
//!
//! tests/gemm/test_blackwell.py runs the same cases on a real GPU. Each of the two tests computes the exact
//! result for itself, and the stored checksum shows that they expect the same bits.

use half::bf16;
use prime_kernels::format::Format;
use prime_kernels::problem::{Gemm, Operand, Product};
use prime_kernels::registry::GpuPath;
use serde::Deserialize;

use crate::cards::{SM90, SM120};
use crate::problems::Problem;
use crate::runtime::take_launches;
use crate::tensors::{Match, Tensors, lowering};

#[derive(Deserialize)]
struct Case {
    product: String,
    sizes: Vec<usize>,
    /// The width of A.
    width: usize,
    columns: usize,
    checksum: u64,
}

/// Returns the value at `index` of an operand, which is an integer from -15 to 15. `side` is 0 for A and 1
/// for B.
fn value(side: usize, index: usize) -> i32 {
    ((index * index + 7 * index + 500 * side) % 1009 % 31) as i32 - 15
}

impl Case {
    fn product(&self) -> Product {
        match self.product.as_str() {
            "forward" => Product::Forward { k: self.width },
            "input gradient" => Product::InputGradient { k: self.width },
            _ => Product::WeightGradient { out_rows: self.width },
        }
    }

    fn exact(&self) -> Vec<u16> {
        let (&Self { width, columns, .. }, mut sums, mut first) = (self, Vec::<i32>::new(), 0);
        for (group, size) in self.sizes.iter().enumerate() {
            let (rows, product) = (first..first + size, self.product());
            let is_weight_gradient = matches!(product, Product::WeightGradient { .. });
            let (out_rows, terms) = if is_weight_gradient { (0..width, rows) } else { (rows, 0..width) };
            for (row, column) in out_rows.flat_map(|row| (0..columns).map(move |column| (row, column))) {
                let term = |k: usize| match product {
                    Product::Forward { .. } => {
                        value(0, row * width + k) * value(1, (group * columns + column) * width + k)
                    }
                    Product::InputGradient { .. } => {
                        value(0, row * width + k) * value(1, (group * width + k) * columns + column)
                    }
                    _ => value(0, k * width + row) * value(1, k * columns + column),
                };
                sums.push(terms.clone().map(term).sum());
            }
            first += size;
        }
        sums.into_iter().map(|sum| bf16::from_f32(sum as f32).to_bits()).collect()
    }
}

#[test]
fn the_portable_kernel_and_sm120s_give_the_exact_bits() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("../gemm/exact_cases.json")).unwrap();
    for case in cases {
        let want = case.exact();
        let checksum: u64 =
            want.iter().zip((1..=251).cycle()).map(|(&bits, weight)| u64::from(bits) * weight).sum();
        assert_eq!(checksum, case.checksum);
        let (formats, product) = ([Format::Bf16; 2], case.product());
        let shape =
            Problem { formats, product, sizes: &case.sizes, padding: 0, columns: case.columns }.shape();
        // The card `SM90` interprets the same PTX that a real Hopper GPU runs.
        for card in [SM90, SM120] {
            for (path, namespace) in [(GpuPath::Sm80, "gemm4sm80"), (GpuPath::Sm120, "5sm120")] {
                let mut tensors = Tensors::default();
                let counts = shape.layouts().map(|layout| layout.rows.total() * layout.width);
                let operands = [0, 1].map(|side| {
                    Operand::bf16(tensors.bf16(counts[side], |_, index| value(side, index) as f32))
                });
                let out = tensors.output(want.len(), Match::Exactly);
                let gemm = Gemm { out, ..Gemm::new(shape, tensors.offsets(&case.sizes), operands) };
                // SAFETY: the shape gave each tensor its size.
                unsafe { lowering(card.backend_on(path)).gemm(gemm, false) }.unwrap();
                assert!(matches!(&take_launches()[..], [only] if only.kernel.contains(namespace)));
                let got =
                    tensors.results().remove(0).into_iter().map(|value| bf16::from_f32(value).to_bits());
                assert!(got.eq(want.iter().copied()), "{} on {path:?} of {card:?}", case.product);
            }
        }
    }
}
