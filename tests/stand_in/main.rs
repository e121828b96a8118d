//! Blackwell's real host code, CUTLASS's included, on GPUs that run no kernel.
#![cfg(all(pk_gemm_sm100_bf16, pk_gemm_sm100_nvfp4, pk_gemm_sm100_mxfp8))]

mod cuda;

use std::collections::BTreeSet;

use cuda::{CARDS, Fault, Launch};
use prime_kernels::backend::{Backend, Gpu, Queue};
use prime_kernels::error::Result;
use prime_kernels::lower::{Host, Lowering};
use prime_kernels::problem::Address;
use prime_kernels::registry::GpuPath;

#[derive(Clone)]
struct Heap;

impl Host for Heap {
    type Memory = Vec<u128>;

    fn allocate(&self, bytes: usize) -> Result<(Self::Memory, Address)> {
        let mut memory = vec![0; bytes.div_ceil(size_of::<u128>())];
        let address = Address(memory.as_mut_ptr().expose_provenance());
        Ok((memory, address))
    }

    fn unlocked<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        work()
    }
}

fn lowering(ordinal: usize, path: GpuPath) -> Lowering<Heap> {
    let backend = Backend::Gpu(Gpu::get(ordinal).unwrap(), path);
    Lowering { queue: Queue { backend, stream: Address::default(), threads: 0 }, host: Heap }
}

fn with_fault(fault: Fault, path: GpuPath) -> Lowering<Heap> {
    lowering(CARDS.iter().position(|card| card.fault == Some(fault)).unwrap(), path)
}

fn assert_says(message: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}

#[test]
fn the_first_run_launches_each_of_cutlasss_kernels_on_the_whole_gpu() {
    for (ordinal, card) in CARDS.iter().enumerate().filter(|(_, card)| card.fault.is_none()) {
        let path = if card.major == 11 { GpuPath::Sm110 } else { GpuPath::Sm100 };
        let mut lowering = lowering(ordinal, path);
        assert_eq!(lowering.check_gemms().unwrap(), None);
        assert_eq!(lowering.queue.backend.name(), path.name());
        let launches: Vec<Launch> = cuda::take_launches().into_iter().filter(Launch::is_cutlass).collect();
        // Three tiles in each format, and BF16's two gradients.
        assert_eq!(launches.iter().map(|launch| &launch.kernel).collect::<BTreeSet<_>>().len(), 11);
        for launch in launches {
            assert_eq!(launch.blocks, card.multiprocessors / launch.cluster * launch.cluster, "{launch:?}");
            assert!(launch.shared_bytes <= 232_448, "{launch:?}");
            assert!(
                launch.maps.len() >= 2 && launch.maps.iter().all(|&word| word == !(1 << 21)),
                "{launch:?}"
            );
        }
        assert_eq!(lowering.check_gemms().unwrap(), None);
        assert!(cuda::take_launches().is_empty());
    }
}

#[test]
fn a_failed_encode_launches_nothing_and_gives_way_with_one_warning() {
    let mut lowering = with_fault(Fault::Encode, GpuPath::Sm100);
    assert_says(&lowering.check_gemms().unwrap().unwrap(), &["pk_gemm_sm100_nvfp4", "CUDA error 1,", "sm80"]);
    assert!(!cuda::take_launches().iter().any(Launch::is_cutlass));
    let mut later = with_fault(Fault::Encode, GpuPath::Sm100);
    assert_eq!(later.check_gemms().unwrap(), None);
    assert_eq!([lowering, later].map(|lowering| lowering.queue.backend.name()), ["sm80"; 2]);
}

#[test]
fn tiles_must_have_the_same_bits() {
    let mut lowering = with_fault(Fault::LastBit, GpuPath::Sm100);
    assert_says(&lowering.check_gemms().unwrap().unwrap(), &["differ from those of a smaller tile"]);
    assert_eq!(lowering.queue.backend.name(), "sm80");
}

#[test]
fn a_kernel_that_faults_is_an_error_that_asks_for_a_new_process() {
    let message = with_fault(Fault::Sticky, GpuPath::Sm100).check_gemms().unwrap_err().to_string();
    assert_says(&message, &["ILLEGAL_ADDRESS", "lost its CUDA context", "PRIME_KERNELS_BACKEND=sm80"]);
    assert!(!message.contains("takes its place"));
}

#[test]
fn wrong_codes_are_an_error_on_every_path_and_in_every_call() {
    for (path, launches) in [(GpuPath::Sm80, 1), (GpuPath::Sm100, 0)] {
        let message = with_fault(Fault::Codes, path).check_quantizers().unwrap_err().to_string();
        assert_says(&message, &["quantize_nvfp4_activations", "codes differ", "PRIME_KERNELS_ARCH=8.0"]);
        assert_eq!(cuda::take_launches().len(), launches);
    }
}
