//! KV caches and recurrent states: what a plan lists, and where each lies in a page or a slot.

use crate::support::*;
use lowbeam_plan::reference::Reference;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Attention, Backend, CacheKind, CacheLayout, CacheRegion, PAGE_TOKENS, Plan, State, fuse};

/// The numbers in the KV cache of one position of [`ATTENTION`].
const KV_LEN: usize = 2 * HEAD_DIM;

/// Four attention ops. The first, the third and the fourth share a KV cache, and the second has its own.
fn plan_with_shared_cache(window: Option<usize>) -> Plan {
    let attention = Attention { window, ..ATTENTION };
    plan_of(|model, x| {
        let owner = model.attention(x, attention);
        let mut x = model.attention(owner, attention);
        for _ in 0..2 {
            x = model.builder.attention_with_shared_cache(x, owner, attention).unwrap();
        }
        x
    })
}

/// The layout of a back end that takes one byte for each number, and has pages of one position.
fn layout(plan: &Plan) -> CacheLayout {
    CacheLayout::new(plan, &fuse(plan), State::number_count)
}

fn attention_stages(plan: &Plan) -> Vec<usize> {
    let stages = fuse(plan);
    (0..stages.len()).filter(|&index| matches!(stages[index], Stage::Attention(_))).collect()
}

#[test]
fn a_shared_kv_cache_counts_once() {
    for (window, kind) in [(None, CacheKind::Page), (Some(4), CacheKind::WindowPage)] {
        let plan = plan_with_shared_cache(window);
        assert_eq!(plan.states().map(|(_, state)| state.kind()).collect::<Vec<_>>(), [kind; 2]);

        let layout = layout(&plan);
        let shared = CacheRegion { kind, start: 0, bytes: KV_LEN };
        let unshared = CacheRegion { start: KV_LEN, ..shared };
        let regions: Vec<_> = attention_stages(&plan).into_iter().map(|stage| layout.region(stage).unwrap()).collect();
        assert_eq!(regions, [shared, unshared, shared, shared]);
        assert_eq!(layout.regions(), [shared, unshared]);
        assert_eq!(layout.bytes(kind), 2 * KV_LEN);

        let memory = Reference.compile(&plan, CAPACITY).unwrap().cache_memory();
        assert_eq!(memory.bytes(kind), 2 * KV_LEN * PAGE_TOKENS * size_of::<f32>());
        assert_eq!(memory.page + memory.window_page + memory.slot, memory.bytes(kind));
    }
}

#[test]
fn a_device_that_holds_only_a_later_sharer_has_a_cache_for_it() {
    let plan = plan_with_shared_cache(None);
    let attention_stages = attention_stages(&plan);
    let partition = plan.holding(fuse(&plan)[attention_stages[2]..].iter());
    assert_eq!(partition.states().count(), 1);

    let layout = layout(&partition);
    let region = Some(CacheRegion { kind: CacheKind::Page, start: 0, bytes: KV_LEN });
    let regions: Vec<_> = attention_stages.into_iter().map(|stage| layout.region(stage)).collect();
    assert_eq!(regions, [None, None, region, region]);
}

#[test]
fn only_layers_with_the_same_kind_of_cache_can_share_it() {
    let mut model = TestModel::default();
    let x = model.embed();
    let owner = model.attention(x, ATTENTION);
    let mut refusal = |owner, attention| model.builder.attention_with_shared_cache(x, owner, attention).unwrap_err();
    assert!(refusal(x, ATTENTION).cause().contains("only an attention op"));
    assert!(refusal(owner, Attention { window: Some(4), ..ATTENTION }).cause().contains("the same KV heads"));
    assert!(refusal(owner, Attention { kv_heads: 2, ..ATTENTION }).cause().contains("the same KV heads"));
}

#[test]
fn each_kind_of_unit_is_packed_by_itself() {
    let plan = hybrid_model();
    assert!(plan.has_full_attention() && plan.is_recurrent() && plan.window().is_none());

    let conv_history = 3 * 4 * HEAD_DIM;
    let delta_state = 2 * HEAD_DIM * HEAD_DIM;
    let expected = [
        CacheRegion { kind: CacheKind::Page, start: 0, bytes: KV_LEN },
        CacheRegion { kind: CacheKind::Page, start: KV_LEN, bytes: KV_LEN },
        CacheRegion { kind: CacheKind::Slot, start: 0, bytes: conv_history },
        CacheRegion { kind: CacheKind::Slot, start: conv_history, bytes: delta_state },
    ];
    assert_eq!(layout(&plan).regions(), expected);
    assert_eq!(layout(&plan).bytes(CacheKind::WindowPage), 0);
    assert_eq!(layout(&plan.unfused()).regions(), expected);
}
