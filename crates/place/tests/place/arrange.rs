//! Where the layers of published models go, on devices that have only a size.

use crate::support::{CAPACITY, WISHES};
use lowbeam_codec::Codec;
use lowbeam_place::{Member, Offload, Wishes, arrange};
use lowbeam_plan::{Backend, Capacity, Error, Executor, ExpertLayer, Plan, Remedy, Result, stage::Stage};
use std::sync::Arc;

const MB: usize = 1_000_000;

/// These use as few GPUs as will do.
const AUTO: Wishes = Wishes { fewest: true, ..WISHES };

/// A back end that can run nothing.
struct SizeOnly {
    name: &'static str,
    free_bytes: Option<usize>,
}

impl Backend for SizeOnly {
    fn describe(&self) -> String {
        self.name.into()
    }

    fn preferred_rows(&self) -> usize {
        256
    }

    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        self.free_bytes.or(cap)
    }

    fn compile(&self, _: &Plan, _: Capacity) -> Result<Box<dyn Executor>> {
        Err(Error::new("it has only a size"))
    }
}

fn gpu(name: &'static str, megabytes: usize) -> Member {
    Member::new(name, Arc::new(SizeOnly { name, free_bytes: Some(megabytes * MB) }))
}

/// A CPU does not tell its free memory, so its size is a cap.
fn capped_cpu(megabytes: usize) -> Member {
    let backend = Arc::new(SizeOnly { name: "cpu", free_bytes: None });
    Member { is_host: true, cap: Some(megabytes * MB), ..Member::new("cpu", backend) }
}

fn cpu() -> Member {
    capped_cpu(64_000)
}

/// Describes the split of a model in Q4_0.
fn place(model: &str, members: &[Member], wishes: Wishes) -> Result<String> {
    let plan = lowbeam_models::random(model, Codec::Q4_0).unwrap().plan;
    Ok(arrange(&plan, CAPACITY, members.to_vec(), &wishes)?.describe())
}

/// A layer of this model takes 108.5 MB and its cache 21. The embedding and the head take 350 each, and the activations
/// about 50.
#[test]
fn gpus_are_filled_evenly_and_the_cpu_gets_only_the_rest() {
    let on = |members: &[Member], wishes| place("qwen3-8b", members, wishes).unwrap();
    assert_eq!(on(&[gpu("a", 8000), gpu("b", 8000), cpu()], AUTO), "a");
    let halves = "a with the embedding, layers 0 to 17; b with layers 18 to 35, the head";
    assert_eq!(on(&[gpu("a", 8000), gpu("b", 8000), cpu()], WISHES), halves);
    assert_eq!(on(&[gpu("a", 4000), gpu("b", 4000), gpu("c", 4000), cpu()], AUTO), halves);
    assert_eq!(on(&[gpu("a", 8000), gpu("a", 8000)], WISHES), halves.replace("b with", "a with"));
    assert_eq!(
        on(&[gpu("a", 2050), cpu()], AUTO),
        "a with layers 0 to 14; cpu with the embedding, layers 15 to 35, the head"
    );
    assert_eq!(
        on(&[cpu(), gpu("a", 2050)], WISHES),
        "cpu with the embedding, layers 0 to 23; a with layers 24 to 35, the head"
    );
    assert_eq!(on(&[gpu("a", 100), cpu()], AUTO), "cpu");
    assert_eq!(
        on(&[gpu("a", 8000), cpu()], Wishes { cache_tokens: 32_768, ..AUTO }),
        "a with layers 0 to 27; cpu with the embedding, layers 28 to 35, the head"
    );
}

/// This model has 335 MB of weights, of which the embedding has 88. Its cache takes 73 MB.
#[test]
fn a_tied_embedding_counts_once() {
    assert_eq!(place("qwen3-0.6b", &[gpu("a", 460), cpu()], Wishes { cache_tokens: 512, ..AUTO }).unwrap(), "a");
}

/// The experts of one layer of this model take 340 MB, and all but the experts about 1,200.
#[test]
fn experts_leave_a_gpu_before_layers_do() {
    let on_gpu_of = |megabytes| place("qwen3-30b-a3b", &[gpu("a", megabytes), cpu()], AUTO).unwrap();
    assert_eq!(
        on_gpu_of(8200),
        "a with layers 0 to 47, the head; cpu with the embedding, the experts of layers 20 to 47"
    );
    let on_small_gpu = on_gpu_of(600);
    assert!(on_small_gpu.contains("; cpu with the embedding, layers 2"), "{on_small_gpu}");
}

#[test]
fn what_cannot_be_done_is_refused_with_a_remedy() {
    let refused = |members: &[Member], wishes: Wishes, cause: &str, remedy: Option<Remedy>| {
        let error = place("qwen3-8b", members, wishes).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
        assert_eq!(error.remedies().first().copied(), remedy, "{error}");
    };
    let two_gpus = [gpu("a", 1000), gpu("b", 1000)];
    refused(&two_gpus, WISHES, "MB on a and", Some(Remedy::AddCpu));
    refused(&[gpu("a", 1000), capped_cpu(1000)], WISHES, "MB on cpu", Some(Remedy::RaiseMemoryCap));
    refused(&[gpu("a", 1000), cpu()], Wishes { experts_on_host: true, ..WISHES }, "no experts", None);

    let layers_refused = |counts: &[usize], cause: &str| {
        refused(&two_gpus, Wishes { layers: Some(counts.into()), ..WISHES }, cause, Some(Remedy::ChangeLayerSplit));
    };
    layers_refused(&[30, 7], "adds up to 37, but the model has 36");
    layers_refused(&[30, 5], "adds up to 35");
    layers_refused(&[usize::MAX, 1], "adds up to");
    layers_refused(&[1, 2, 33], "2 devices need a number of layers each, but 3 are given");
}

/// It takes every layer, and can run nothing.
struct AnyOffload;

impl Offload for AnyOffload {
    fn takes(&self, _: &Plan, _: &[Stage], _: &ExpertLayer, _: bool) -> bool {
        true
    }

    fn compile(&self, _: &Plan, _: Capacity, _: bool) -> Result<Box<dyn Executor>> {
        Err(Error::new("it has only a size"))
    }
}

/// The experts of one layer of this model take 340 MB, and all but the experts about 1,400.
#[test]
fn a_gpu_that_can_offload_experts_caches_about_half_of_as_few_layers_as_will_do() {
    let gpu = |name, megabytes| Member { offload: Some(Arc::new(AnyOffload)), ..gpu(name, megabytes) };
    let on = |members: &[Member], wishes| place("qwen3-30b-a3b", members, wishes).unwrap();
    let caching =
        |percent, layers| format!("caching {percent}% of the experts of layers {layers} from the host's memory");
    assert_eq!(on(&[gpu("a", 24_000), cpu()], AUTO), "a");
    assert_eq!(on(&[gpu("a", 16_000), cpu()], AUTO), format!("a, {}", caching(44, "37 to 47")));
    assert_eq!(on(&[gpu("a", 8000), cpu()], AUTO), format!("a, {}", caching(38, "0 to 47")));
    assert_eq!(
        on(&[gpu("a", 24_000), cpu()], Wishes { experts_on_host: true, ..AUTO }),
        "a, leaving the experts of layers 0 to 47 in the host's memory"
    );
    assert_eq!(
        on(&[gpu("a", 6000), gpu("b", 6000), cpu()], AUTO),
        format!(
            "a with the embedding, layers 0 to 23, {}; b with layers 24 to 47, the head, {}",
            caching(47, "6 to 23"),
            caching(47, "30 to 47")
        )
    );

    // The host holds the cached experts too, so where it is short of room, fewer layers leave the GPU.
    assert_eq!(on(&[gpu("a", 8000), capped_cpu(12_000)], AUTO), format!("a, {}", caching(15, "13 to 47")));
    // A GPU with no room for one layer's experts leaves them to the CPU.
    assert_eq!(
        on(&[gpu("a", 1500), cpu()], AUTO),
        "a with layers 0 to 47, the head; cpu with the embedding, the experts of layers 0 to 47"
    );
}
