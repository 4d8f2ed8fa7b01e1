//! Published shapes on devices that have only a size.

use crate::*;
use lowbeam_codec::Codec;
use lowbeam_place::arrange;
use lowbeam_plan::{Backend, Error, Executor};

struct Sized(&'static str, Option<usize>);

impl Backend for Sized {
    fn describe(&self) -> String {
        self.0.into()
    }
    fn preferred_rows(&self) -> usize {
        256
    }
    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        self.1.or(cap)
    }
    fn compile(&self, _: &Plan, _: Capacity) -> Result<Box<dyn Executor>> {
        Err(Error::new("it has only a size"))
    }
}

/// Each device is its name and its megabytes. The CPU's are a cap.
fn place(shape: &str, devices: &[(&'static str, usize)], wishes: Wishes) -> String {
    let member = |&(name, size): &(&'static str, usize)| {
        let (is_host, bytes) = (name == "cpu", Some(size * 1_000_000));
        Member {
            is_host,
            cap: bytes.filter(|_| is_host),
            ..Member::new(name, Arc::new(Sized(name, bytes.filter(|_| !is_host))))
        }
    };
    let plan = lowbeam_models::random(shape, Codec::Q4_0).unwrap().plan;
    arrange(&plan, CAPACITY, devices.iter().map(member).collect(), &wishes)
        .map_or_else(|error| error.to_string(), |split| split.describe())
}

const CPU: (&str, usize) = ("cpu", 64_000);
const AUTO: Wishes = Wishes { fewest: true, ..WISHES };

// A layer of the 8B takes 108.5 MB and its cache 21; the embedding and the head 350 each; activations about 50.
#[test]
fn gpus_are_filled_evenly_and_the_cpu_gets_only_the_rest() {
    let on = |devices: &[_], wishes| place("qwen3-8b", devices, wishes);
    assert_eq!(on(&[("a", 8000), ("b", 8000), CPU], AUTO), "a");
    let halves = "a with the embedding, layers 0 to 17; b with layers 18 to 35, the head";
    assert_eq!(on(&[("a", 8000), ("b", 8000), CPU], WISHES), halves);
    assert_eq!(on(&[("a", 4000), ("b", 4000), ("c", 4000), CPU], AUTO), halves);
    assert_eq!(on(&[("a", 8000), ("a", 8000)], WISHES), halves.replace("b with", "a with"));
    assert_eq!(
        on(&[("a", 2050), CPU], AUTO),
        "a with layers 0 to 14; cpu with the embedding, layers 15 to 35, the head"
    );
    assert_eq!(
        on(&[CPU, ("a", 2050)], WISHES),
        "cpu with the embedding, layers 0 to 23; a with layers 24 to 35, the head"
    );
    assert_eq!(on(&[("a", 100), CPU], AUTO), "cpu");
    let long = Wishes { cache_tokens: 32_768, ..AUTO };
    assert_eq!(
        on(&[("a", 8000), CPU], long),
        "a with layers 0 to 27; cpu with the embedding, layers 28 to 35, the head"
    );
}

#[test]
fn a_tied_embedding_counts_once() {
    // 335 MB of weights, of which the embedding has 88; and 73 MB of cache.
    assert_eq!(place("qwen3-0.6b", &[("a", 460), CPU], Wishes { cache_tokens: 512, ..AUTO }), "a");
}

// The experts of a layer take 340 MB, and all else about 1,200.
#[test]
fn experts_leave_a_gpu_before_layers_do() {
    let on = |size| place("qwen3-30b-a3b", &[("a", size), CPU], AUTO);
    assert_eq!(on(8200), "a with layers 0 to 47, the head; cpu with the embedding, the experts of layers 20 to 47");
    assert!(on(600).contains("; cpu with the embedding, layers 2"), "{}", on(600));
}

#[test]
fn what_cannot_be_done_is_refused_with_a_remedy() {
    let layers = |counts: &[usize]| Wishes { layers: Some(counts.into()), ..WISHES };
    let two = [("a", 1000), ("b", 1000)];
    for (devices, wishes, words) in [
        (&two[..], WISHES, "add cpu to --device"),
        (&[("a", 1000), ("cpu", 1000)], WISHES, "raise --max-memory"),
        (&two, layers(&[30, 7]), "adds up to 37, but the model has 36"),
        (&two, layers(&[30, 5]), "adds up to 35"),
        (&two, layers(&[usize::MAX, 1]), "adds up to"),
        (&two, layers(&[1, 2, 33]), "3 numbers for 2 devices"),
        (&[("a", 1000), CPU], Wishes { experts_on_host: true, ..WISHES }, "no experts"),
    ] {
        let error = place("qwen3-8b", devices, wishes);
        assert!(error.contains(words), "{error}");
    }
}
