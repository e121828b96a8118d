//! Tests the first run, which is the check that a process makes before it trusts a Blackwell GPU. The real
//! kernels must pass it, and each kind of fault must lead to the right warning or error.

use std::collections::BTreeSet;

use prime_kernels::lower::Lowering;
use prime_kernels::registry::GpuPath;

use crate::cards::{Behavior, CARDS, Card};
use crate::runtime::{Launch, take_launches};
use crate::tensors::{Heap, lowering};
use crate::{assert_says, on_each_blackwell};

fn with_fault(behavior: Behavior, path: GpuPath) -> Lowering<Heap> {
    lowering(CARDS.iter().find(|card| card.behavior == behavior).unwrap().backend_on(path))
}

on_each_blackwell!(the_real_kernels_pass);
fn the_real_kernels_pass(card: Card) {
    let mut lowering = lowering(card.backend());
    lowering.check_quantizers().unwrap();
    assert!(take_launches().len() >= 6);
    assert_eq!(lowering.check_gemms().unwrap(), None);
    assert_eq!(lowering.queue.backend.name(), card.target().1.name());
    // At least seven GEMMs each run up to three problems, on this back end and on the portable one. A problem
    // is skipped if both would take the same kernel.
    assert!(take_launches().len() >= 36);
}

#[test]
fn the_first_run_launches_each_of_cutlasss_kernels_on_the_whole_gpu() {
    for card in CARDS.into_iter().filter(|card| card.behavior == Behavior::Records) {
        let (mut lowering, path) = (lowering(card.backend()), card.target().1);
        assert_eq!(lowering.check_gemms().unwrap(), None);
        assert_eq!(lowering.queue.backend.name(), path.name());
        let launches: Vec<Launch> = take_launches().into_iter().filter(Launch::is_cutlass).collect();
        // The forward product has three tiles in each of three formats, and two in MXFP4. BF16 also has a
        // kernel for each of its two gradients.
        assert_eq!(launches.iter().map(|launch| &launch.kernel).collect::<BTreeSet<_>>().len(), 13);
        for launch in launches {
            assert_eq!(launch.blocks, card.multiprocessors / launch.cluster * launch.cluster, "{launch:?}");
            assert!(launch.shared_bytes <= 232_448, "{launch:?}");
            assert_eq!(launch.maps, [!(1 << 21); 2], "{launch:?}");
        }
        assert_eq!(lowering.check_gemms().unwrap(), None);
        assert!(take_launches().is_empty());
    }
}

#[test]
fn a_failed_encode_launches_nothing_and_gives_way_with_one_warning() {
    let mut lowering = with_fault(Behavior::RefusesTensorMaps, GpuPath::Sm100);
    assert_says(&lowering.check_gemms().unwrap().unwrap(), &["pk_gemm_sm100_nvfp4", "CUDA error 1,", "sm80"]);
    assert!(!take_launches().iter().any(Launch::is_cutlass));
    let mut later = with_fault(Behavior::RefusesTensorMaps, GpuPath::Sm100);
    assert_eq!(later.check_gemms().unwrap(), None);
    assert_eq!([lowering, later].map(|lowering| lowering.queue.backend.name()), ["sm80"; 2]);
}

#[test]
fn tiles_must_have_the_same_bits() {
    let mut lowering = with_fault(Behavior::ChangesLastBit, GpuPath::Sm100);
    assert_says(&lowering.check_gemms().unwrap().unwrap(), &["differ from those of a smaller tile"]);
    assert_eq!(lowering.queue.backend.name(), "sm80");
}

#[test]
fn a_kernel_that_faults_is_an_error_that_asks_for_a_new_process() {
    let message = with_fault(Behavior::LosesContext, GpuPath::Sm100).check_gemms().unwrap_err().to_string();
    assert_says(&message, &["ILLEGAL_ADDRESS", "lost its CUDA context", "PRIME_KERNELS_BACKEND=sm80"]);
    assert!(!message.contains("takes its place"));
}

#[test]
fn wrong_codes_are_an_error_on_every_path_and_in_every_call() {
    for (path, launches) in [(GpuPath::Sm80, 1), (GpuPath::Sm100, 0)] {
        let message = with_fault(Behavior::LeavesNoCodes, path).check_quantizers().unwrap_err().to_string();
        assert_says(&message, &["quantize_nvfp4_activations", "codes differ", "PRIME_KERNELS_ARCH=8.0"]);
        assert_eq!(take_launches().len(), launches);
    }
}
