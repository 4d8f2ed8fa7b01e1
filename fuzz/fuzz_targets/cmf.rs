//! The input is the envelope, the header and the directory of a CMF file.
#![no_main]

use lowbeam_fuzz::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    lowbeam_format::locate_header(data);
    load(&write("model.cmf", &[data], FILE_BYTES));
});
