//! libFuzzer's entry. `KURYR_FUZZ` names the target.

#![no_main]
#![allow(unsafe_code, reason = "libFuzzer finds its entry by an unmangled name")]

use std::sync::LazyLock;

use kuryr::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("KURYR_FUZZ").unwrap_or_default();
    let Some((_, target)) = TARGETS.into_iter().find(|(name, _)| *name == wanted) else {
        eprintln!("Set KURYR_FUZZ to one of {:?}", TARGETS.map(|(name, _)| name));
        std::process::exit(2)
    };
    target
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    TARGET(bytes);
});
