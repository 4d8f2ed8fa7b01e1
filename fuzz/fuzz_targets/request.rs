//! The input is a byte that chooses a route, and then the body of a request to it.
#![no_main]

use lowbeam::{Device, Model};
use std::sync::LazyLock;

static MODEL: LazyLock<Model> = LazyLock::new(|| {
    Model::builder().device(Device::Reference).queue(1 << 20).load(lowbeam_fuzz::fixture("hf/llama")).unwrap()
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&route, body)) = data.split_first() else { return };
    lowbeam_server::relay::affinity_key(body);
    lowbeam_server::fuzz_request(&MODEL, route.into(), body);
});
