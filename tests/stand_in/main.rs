//! Runs the Blackwell kernels without the chip. The real host code launches them, through a stand-in for CUDA
//! that hands their PTX to the interpreter of tests/interpreter. docs/interpreter.md is the guide.
#![cfg(all(
    twins,
    pk_gemm_sm100_bf16,
    pk_gemm_sm100_nvfp4,
    pk_gemm_sm100_mxfp8,
    pk_gemm_sm100_mxfp4,
    pk_gemm_sm120
))]

// The stand-in, and what the tests share.
mod cards;
mod driver;
mod problems;
mod ptx;
mod runtime;
mod tensors;

// Tests of the interpreter.
mod hopper_bits;
mod planted_faults;
mod references;

// Tests of our kernels.
mod decoded_weights;
mod epilogues;
mod first_run;
mod gemms;
mod layers;
mod quantizers;

/// Defines functions that take the place of a C library's.
#[macro_export]
macro_rules! exported {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {
        $(#[unsafe(no_mangle)] unsafe extern "C" fn $name($($parameters)*) -> $result $body)*
    };
}

/// Turns a function that takes a card into three tests: on sm_100, sm_110 and sm_120.
#[macro_export]
macro_rules! on_each_blackwell {
    ($test:ident) => {
        mod $test {
            #[test]
            fn sm100() {
                super::$test($crate::cards::SM100)
            }

            #[test]
            fn sm110() {
                super::$test($crate::cards::SM110)
            }

            #[test]
            fn sm120() {
                super::$test($crate::cards::SM120)
            }
        }
    };
}

fn assert_says(message: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}

/// Fails unless this thread has launched each of the card's kernels whose mangled name is `wanted`.
fn assert_launched_all(card: cards::Card, wanted: impl Fn(&str) -> bool) {
    let launches = runtime::take_launches();
    let kernels: Vec<_> =
        ptx::modules(card).flat_map(|module| module.kernels()).filter(|name| wanted(name)).collect();
    let missed: Vec<_> =
        kernels.iter().filter(|&name| launches.iter().all(|own| own.kernel != *name)).collect();
    assert!(!kernels.is_empty() && missed.is_empty(), "no case runs {missed:#?}");
}
