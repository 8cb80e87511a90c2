#![no_main]

#[path = "../oracle.rs"]
mod oracle;

// The first byte sets how the bodies are split.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let [step, stream @ ..] = data {
        oracle::requests(stream, usize::from(*step) + 1);
        oracle::response(stream, usize::from(*step) + 1);
    }
});
