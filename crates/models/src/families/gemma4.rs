//! Gemma 4. It has Gemma 3's sandwich of norms and its local layers, and also:
//!
//! - a norm of the values, and a scalar that multiplies each layer's result;
//! - wider heads in the global layers, which rotate only their fastest pairs, and may take their keys for values;
//! - in E2B and E4B, per-layer embeddings, and last layers that read the KV caches of earlier ones;
//! - in the 26B-A4B, experts beside each feed-forward network.
//!
//! The 12B calls itself `gemma4_unified`, after its way with images. Its text model is the same.

use super::gemma3::with_gemma_blocks;
use super::prelude::*;
use crate::blocks::attention::{K_NORM, K_PROJ, O_PROJ, Q_NORM, Q_PROJ, QKV_PROJ, V_PROJ, normalize_and_rotate};
use crate::blocks::layer::residual;
use crate::blocks::moe::{routed_experts, router_scores};
use crate::blocks::norm::norm;
use crate::blocks::per_layer_input::PerLayerInputs;
use crate::rope::RopeArgs;
use crate::weights::{Channels, Layer, MatrixSpec, TensorKey, VectorKind};
use lowbeam_error::{Error, ensure};
use lowbeam_plan::{Attention, Norm, NormKind};

pub const GEMMA4: Family = Family {
    name: "gemma4",
    class: "Gemma4",
    gguf_name: "gemma4",
    hf_layout: Layout {
        synonyms: &[
            (".router.proj.", ".mlp.gate."),
            // This one is MLX's.
            (".experts.switch_glu.", ".mlp.switch_mlp."),
            (".experts.", ".mlp.experts."),
        ],
        ..Layout::HF
    },
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 24, "global_head_dim": hidden / 2,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": hidden, "enable_moe_block": true, "top_k_experts": 3,
        })
    },
};

pub const GEMMA4_UNIFIED: Family = Family {
    name: "gemma4_unified",
    class: "Gemma4Unified",
    from_hf: |config| {
        from_hf(&config.with_defaults(json!({
            "hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144,
        })))
    },
    tiny_config: |hidden| {
        json!({
            "sliding_window": 24, "global_head_dim": hidden / 2, "num_global_key_value_heads": 1,
            "attention_k_eq_v": true, "final_logit_softcapping": 30,
        })
    },
    ..GEMMA4
};

const V_NORM: Name = Name::hf_only("{layer}.self_attn.v_norm.weight");
const LAYER_SCALAR: Name = Name::new("{layer}.layer_scalar", "{layer}.layer_output_scale.weight");
const ROUTER_NORM: Name = Name::new("{layer}.router.scale", "{layer}.ffn_gate_inp.scale");
const EXPERT_SCALES: Name = Name::new("{layer}.router.per_expert_scale", "{layer}.ffn_down_exps.scale");
const AFTER_DENSE_NORM: Name =
    Name::new("{layer}.post_feedforward_layernorm_1.weight", "{layer}.post_ffw_norm_1.weight");
const BEFORE_MOE_NORM: Name = Name::new("{layer}.pre_feedforward_layernorm_2.weight", "{layer}.pre_ffw_norm_2.weight");
const AFTER_MOE_NORM: Name = Name::new("{layer}.post_feedforward_layernorm_2.weight", "{layer}.post_ffw_norm_2.weight");

/// By default, the last of every so many layers is global.
const PATTERN_PERIOD: usize = 6;
const GLOBAL_ROPE_BASE: f64 = 1e6;
const LOCAL_ROPE_BASE: f64 = 1e4;

struct Gemma4 {
    /// Its attention is that of the global layers.
    config: DecoderConfig,
    local_attention: AttentionArgs,
    /// For each layer, whether it is local.
    is_local: Vec<bool>,
    /// Whether the global layers have no V projection, and take the result of their K projection for it.
    has_values_from_keys: bool,
    /// From this layer on, each reads the KV cache of the last layer of its kind that has one.
    first_sharing_layer: usize,
    /// The intermediate size of those layers. Without it, each has that of its tensors.
    sharing_mlp_width: Option<usize>,
    /// The size of a per-layer embedding, which is 0 if there are none.
    per_layer_width: usize,
    moe: Option<MoeArgs>,
    has_expert_scales: bool,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }));
    config.refuse(&["rope_scaling"])?;
    let mut decoder = with_gemma_blocks(config, hf::decoder(config)?)?;
    let layers = decoder.dimensions.layers;
    decoder.mlp.activation = config.required_activation("hidden_activation")?;
    decoder.attention.scale = 1.0;

    let listed = hf::layer_types(config, layers, "sliding_attention")?;
    let local_layers = listed.unwrap_or(LayerSet::ExceptEvery(PATTERN_PERIOD));
    // transformers makes the last layer global, whatever the config says.
    let is_local: Vec<bool> = (0..layers).map(|layer| local_layers.contains(layer) && layer + 1 < layers).collect();

    let ropes = config.section("rope_parameters")?.unwrap_or_default();
    let mut local_attention = decoder.attention.clone();
    local_attention.window = Some(config.size("sliding_window", MAX_CONTEXT)?);
    local_attention.rope = Some(read_rope(config, ropes.section("sliding_attention")?, &decoder, LOCAL_ROPE_BASE)?);
    [decoder.attention.head_dim, decoder.attention.kv_heads] = read_global_heads(config, &local_attention, &is_local)?;
    decoder.attention.rope = Some(read_rope(config, ropes.section("full_attention")?, &decoder, GLOBAL_ROPE_BASE)?);
    ropes.refuse_unread(&[])?;

    let mut moe = None;
    if config.flag("enable_moe_block")? {
        moe = Some(MoeArgs {
            experts: Some(config.size("num_experts", MAX_EXPERTS)?),
            width: config.optional_size("moe_intermediate_size", MAX_WIDTH)?,
            activation: decoder.mlp.activation,
            ..MoeArgs::new(config.size("top_k_experts", MAX_EXPERTS)?, true)
        });
    }
    let widening = if config.flag("use_double_wide_mlp")? { 2 } else { 1 };
    Ok(Box::new(Gemma4 {
        local_attention,
        is_local,
        has_values_from_keys: config.flag("attention_k_eq_v")?,
        first_sharing_layer: layers - config.count("num_kv_shared_layers", layers)?,
        sharing_mlp_width: decoder.mlp.width.map(|width| widening * width),
        per_layer_width: config.count("hidden_size_per_layer_input", MAX_WIDTH)?,
        moe,
        has_expert_scales: true,
        config: decoder,
    }))
}

/// The head size and the KV heads of the global layers. transformers 5 lists them for each layer, in place of two keys.
fn read_global_heads(config: &Config, local: &AttentionArgs, is_local: &[bool]) -> Result<[usize; 2]> {
    let local_heads = [local.head_dim, local.kv_heads];
    let Some(by_layer) = config.section("per_layer_config")? else {
        let kv_heads = config.optional_size("num_global_key_value_heads", MAX_HEADS)?;
        let kv_heads = if config.flag("attention_k_eq_v")? { kv_heads } else { None };
        return Ok([config.size("global_head_dim", MAX_HEAD_DIM)?, kv_heads.unwrap_or(local.kv_heads)]);
    };
    let mut heads = vec![local_heads; is_local.len()];
    for key in by_layer.keys() {
        let entry = key.parse::<usize>().ok().and_then(|layer| heads.get_mut(layer));
        let entry = entry.ok_or_else(|| config.unsupported("per_layer_config", key))?;
        let overrides = by_layer.section(key)?.unwrap_or_default();
        entry[0] = overrides.optional_size("head_dim", MAX_HEAD_DIM)?.unwrap_or(local.head_dim);
        entry[1] = overrides.optional_size("num_key_value_heads", MAX_HEADS)?.unwrap_or(local.kv_heads);
        overrides.refuse_unknown(&[])?;
    }
    let [listed_local, global] = by_kind_of_layer(&heads, is_local, "per_layer_config")?;
    ensure!(
        listed_local.is_none_or(|listed| listed == local_heads),
        config.unsupported("per_layer_config", "other heads in the local layers")
    );
    Ok(global.unwrap_or(local_heads))
}

/// The one value that a key gives all local layers, and the one that it gives all global layers, if there are any.
fn by_kind_of_layer<T: Copy + PartialEq>(values: &[T], is_local: &[bool], key: &str) -> Result<[Option<T>; 2]> {
    let [mut local, mut global] = [None; 2];
    for (&value, &is_local) in values.iter().zip(is_local) {
        let of_kind = if is_local { &mut local } else { &mut global };
        ensure!(
            *of_kind.get_or_insert(value) == value,
            "the config's {key} differs among layers of one kind, which lowbeam does not support: choose another model"
        );
    }
    Ok([local, global])
}

/// Reads the RoPE of the heads that `decoder` has.
fn read_rope(config: &Config, parameters: Option<Config>, decoder: &DecoderConfig, base: f64) -> Result<RopeArgs> {
    hf::rope(config, &parameters.unwrap_or_default(), decoder, base, Rotary::WholeHead)
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    const KV_HEADS: &str = "attention.head_count_kv";
    let mut config = config.with_defaults(json!({"rope.freq_base": GLOBAL_ROPE_BASE}));
    let layers = gguf::mtp_blocks(&config)?.start;
    let is_local = config.required(PATTERN, config.list(PATTERN, layers, serde_json::Value::as_bool)?)?;

    // The common keys are those of the global layers, but this one may have an entry for each layer.
    let mut local_kv_heads = None;
    if config.get(KV_HEADS).is_some_and(serde_json::Value::is_array) {
        let read_count =
            |count: &serde_json::Value| count.as_u64().filter(|count| (1..=MAX_HEADS as u64).contains(count));
        let counts = config.list(KV_HEADS, layers, read_count)?.unwrap_or_default();
        let [local, global] = by_kind_of_layer(&counts, &is_local, KV_HEADS)?;
        local_kv_heads = local.map(|count| count as usize);
        config.set(KV_HEADS, global.or(local));
    }
    let mut decoder = with_gemma_blocks(&config, gguf::rotary_decoder(&config, weights)?)?;
    decoder.mlp.activation = Activation::GeluTanh;
    decoder.attention.scale = 1.0;
    // Vast divisors in this tensor are all that stops the global layers' slow pairs.
    let has_divisors = decoder.attention.rope.as_ref().is_some_and(|rope| rope.divisors.is_some());
    ensure!(has_divisors, "the file lacks tensor rope_freqs.weight: convert the model again with llama.cpp");

    let head_dim = config.size("attention.key_length_swa", MAX_HEAD_DIM)?;
    config.expect("attention.value_length_swa", head_dim)?;
    config.expect("rope.dimension_count_swa", head_dim)?;
    let local_base = config.optional_number("rope.freq_base_swa", ROPE_BASE)?.unwrap_or(LOCAL_ROPE_BASE);
    let local_attention = AttentionArgs {
        head_dim,
        kv_heads: local_kv_heads.unwrap_or(decoder.attention.kv_heads),
        window: Some(config.size("attention.sliding_window", MAX_CONTEXT)?),
        rope: Some(RopeArgs::new(head_dim, local_base)),
        ..decoder.attention.clone()
    };

    let mut moe = None;
    if config.count("expert_count", MAX_EXPERTS)? > 0 {
        moe = Some(MoeArgs { activation: decoder.mlp.activation, ..gguf::moe(&config)? });
    }
    let first_global = Layer::Model(is_local.iter().position(|is_local| !is_local).unwrap_or(0));
    let has_values = [V_PROJ, QKV_PROJ].iter().any(|&name| weights.shape(TensorKey::new(name, first_global)).is_some());
    Ok(Box::new(Gemma4 {
        config: decoder,
        local_attention,
        is_local,
        has_values_from_keys: !has_values,
        first_sharing_layer: layers - config.count("attention.shared_kv_layers", layers)?,
        sharing_mlp_width: None,
        per_layer_width: config.count("embedding_length_per_layer_input", MAX_WIDTH)?,
        moe,
        // The experts' scales are a part of weights in NVFP4.
        has_expert_scales: weights.has(EXPERT_SCALES),
    }))
}

impl Gemma4 {
    /// `cache_owner` is the attention op of the last layer of this kind that has a KV cache of its own.
    fn attention(
        &self,
        model: &mut ModelBuilder,
        x: Value,
        layer: usize,
        cache_owner: &mut Option<Value>,
    ) -> Result<Value> {
        let is_local = self.is_local[layer];
        let args = if is_local { &self.local_attention } else { &self.config.attention };
        let AttentionArgs { heads, kv_heads, head_dim, scale, window, softcap, .. } = *args;
        let attention = Attention {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            window,
            softcap,
            values_are_keys: false,
            bidirectional: false,
            sees_whole_images: model.sees_whole_images(window),
        };
        let hidden = model.dimensions.hidden;
        let spec = |name, heads: usize| MatrixSpec::new(name, heads * head_dim, hidden).bias(args.qkv_bias);
        let q_spec = spec(Q_PROJ, heads);
        let k_spec = spec(K_PROJ, kv_heads);

        let y = if layer >= self.first_sharing_layer {
            let owner = cache_owner.ok_or_else(|| {
                Error::new(format!(
                    "layer {layer} shares a KV cache, but no layer of its kind has one: the config is wrong"
                ))
            })?;
            // The published checkpoints hold these all the same.
            for name in [K_PROJ, V_PROJ, K_NORM] {
                model.weights.discard(name);
            }
            let q_proj = model.weights.projection(q_spec)?;
            let q = model.linear(x, &q_proj)?;
            let q = normalize_and_rotate(model, q, Q_NORM, args.rope.as_ref(), args)?;
            model.plan.attention_with_shared_cache(q, owner, attention)?
        } else {
            let [q, k, v] = if self.has_values_from_keys && !is_local {
                let q_proj = model.weights.projection(q_spec)?;
                let k_proj = model.weights.projection(k_spec)?;
                let q = model.linear(x, &q_proj)?;
                let k = model.linear(x, &k_proj)?;
                [q, k, k]
            } else {
                let specs = [q_spec, k_spec, spec(V_PROJ, kv_heads)];
                let [q_proj, k_proj, v_proj] = model.weights.fusable_projections(QKV_PROJ, specs)?;
                [model.linear(x, &q_proj)?, model.linear(x, &k_proj)?, model.linear(x, &v_proj)?]
            };
            let q = normalize_and_rotate(model, q, Q_NORM, args.rope.as_ref(), args)?;
            let k = normalize_and_rotate(model, k, K_NORM, args.rope.as_ref(), args)?;
            let v = norm(model, v, V_NORM, head_dim, NormArgs { weight: NormWeight::Ones, ..self.config.layer.norm })?;
            *cache_owner.insert(model.plan.attention(q, k, v, attention)?)
        };
        let o_spec = MatrixSpec::new(O_PROJ, hidden, heads * head_dim).bias(args.output_bias);
        let o_proj = model.weights.projection(o_spec)?;
        model.linear(y, &o_proj)
    }

    /// The feed-forward network of a normalised input, and any experts, which start from the residual stream itself.
    fn feed_forward(&self, model: &mut ModelBuilder, normed: Value, stream: Value, layer: usize) -> Result<Value> {
        let hidden = model.dimensions.hidden;
        let norm_args = self.config.layer.norm;
        let mut mlp_args = self.config.mlp;
        if layer >= self.first_sharing_layer {
            mlp_args.width = self.sharing_mlp_width;
        }
        let dense = mlp(model, normed, &mlp_args)?;
        let Some(moe_args) = &self.moe else { return Ok(dense) };
        let dense = norm(model, dense, AFTER_DENSE_NORM, hidden, norm_args)?;

        // The router has a norm of its own, whose weight is stored times the root of the hidden size.
        let stored = model.weights.vector(ROUTER_NORM, VectorKind::PlainNormWeight, hidden, Channels::Plain)?;
        let weight = stored.iter().map(|weight| weight / (hidden as f32).sqrt()).collect();
        let router_norm = Norm { kind: NormKind::Rms, weight, bias: None, epsilon: norm_args.epsilon };
        let router_input = model.plan.norm(stream, router_norm)?;
        let scores = router_scores(model, router_input, moe_args)?;
        let count = model.plan.shape(scores).width;
        let mut route = moe_args.route.clone();
        if self.has_expert_scales {
            route.expert_scales =
                Some(model.weights.vector(EXPERT_SCALES, VectorKind::Scale, count, Channels::Plain)?);
        }
        let route = model.plan.route(scores, route)?;

        let experts_input = norm(model, stream, BEFORE_MOE_NORM, hidden, norm_args)?;
        let routed = routed_experts(model, experts_input, route, count, moe_args)?;
        let routed = norm(model, routed, AFTER_MOE_NORM, hidden, norm_args)?;
        model.plan.add(dense, routed)
    }
}

impl Architecture for Gemma4 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let norms = config.layer.norms;
        let mut x = token_embedding(model, &config.embedding)?;
        let mut per_layer_inputs = None;
        if self.per_layer_width > 0 {
            per_layer_inputs = Some(PerLayerInputs::new(model, x, self.per_layer_width, config.layer.norm)?);
        }

        let mut local_cache = None;
        let mut global_cache = None;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let cache = if self.is_local[layer] { &mut local_cache } else { &mut global_cache };
            x = residual(model, x, &config.layer, norms.before_mixer, norms.after_mixer, |model, normed| {
                self.attention(model, normed, layer, cache)
            })?;
            let stream = model.gather_in_last_layer(x)?;
            x = residual(model, stream, &config.layer, norms.before_ffn, norms.after_ffn, |model, normed| {
                self.feed_forward(model, normed, stream, layer)
            })?;
            if let Some(inputs) = &per_layer_inputs {
                x = inputs.add_to(model, x, layer, config.mlp.activation)?;
            }
            let scalar = model.weights.vector(LAYER_SCALAR, VectorKind::Scale, 1, Channels::Plain)?;
            x = model.plan.activate(x, Activation::Scale(scalar[0]))?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
