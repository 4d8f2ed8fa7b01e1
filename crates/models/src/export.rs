//! Any checkpoint, respelled as CMF spells it. Matrices stay unread; only the small tensors are decoded.

use crate::{
    Model, Result,
    families::Family,
    formats::{self, MTP, hf},
    spec::Spec,
    stored::Stored,
    weights::{Part, Side, Source},
};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::{Error, ensure};
use serde_json::{Value, json};

/// What a converter must know about a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The embedding or the head.
    Table,
    /// A matrix of a layer.
    Projection,
    /// A small matrix where an error costs much: a router, a gate, the delta rule's decays and strengths.
    Sensitive,
    /// Not a matrix: a gain, a bias, convolution taps.
    Vector,
}

type Tensors = Vec<(Tensor, Role)>;

pub struct Export {
    /// The header's `arch`.
    pub arch: Value,
    /// Under CMF's names, in the order of their use.
    pub tensors: Tensors,
    /// The model that those two make, whose matrices are views of the tensors of the same names. `skipped` is what the
    /// checkpoint holds and they lack.
    pub model: Model,
}

impl Export {
    /// Whether a CMF file stores its gains as these tensors do.
    pub fn norms_match(&self, other: &Checkpoint) -> bool {
        (self.arch["norm_style"] == "gemma") == (other.config["arch"]["norm_style"] == "gemma")
    }
}

/// A layer's parts as CMF holds them, less the experts.
const LAYER: &[Part] = {
    use {Part::*, Side::*};
    &[
        MixerNorm,
        Query,
        Key,
        Value,
        QueryNorm,
        KeyNorm,
        AttentionOut,
        DeltaQkv,
        DeltaZ,
        DeltaA,
        DeltaB,
        DeltaConv,
        DeltaDecay,
        DeltaBias,
        DeltaNorm,
        DeltaOut,
        MixerOutputNorm,
        FfnNorm,
        Ffn(Gate),
        Ffn(Up),
        Ffn(Down),
        Router,
        RouterBias,
        SharedWeight,
        Shared(Gate),
        Shared(Up),
        Shared(Down),
        FfnOutputNorm,
    ]
};

pub fn export(checkpoint: &Checkpoint) -> Result<Export> {
    let source = crate::build(checkpoint)?;
    let (family, spec, stored) = crate::read(checkpoint)?;
    Family::of_cmf(family.name)?;
    let centred = spec.layout.centred_gains || spec.output_norms || spec.delta.is_some();
    let mut walk = Walk { spec: &spec, stored, centred, layer: 0, out: Vec::new() };
    walk.part(Part::Embedding)?;
    (0..spec.layers).try_for_each(|layer| walk.layer(layer))?;
    walk.part(Part::FinalNorm)?;
    walk.part(Part::Head)?;
    let Walk { stored, out: mut tensors, .. } = walk;
    let mut skipped = stored.finish(family.name)?;
    let is_table = |tensor: &(Tensor, Role)| tensor.1 == Role::Table;
    if let [embedding, .., head] = &tensors[..]
        && spec.tied
        && is_table(head)
        && same_values(&embedding.0, &head.0)?
    {
        tensors.pop();
    }

    let tied = tensors.iter().filter(|tensor| is_table(tensor)).count() == 1;
    let mut arch = formats::arch::describe(family, &spec, &source, &tensors, centred, tied)?;
    let model = crate::build(&Checkpoint {
        format: Format::Cmf,
        files: Vec::new(),
        config: json!({"arch": arch}),
        tensors: tensors.iter().map(|(tensor, _)| (tensor.name().into(), tensor.clone())).collect(),
        tables: Vec::new(),
        text: Default::default(),
        lineage: Default::default(),
    });
    let model = model.map_err(|error| Error::new(format!("CMF cannot describe this model: {error}")))?;
    if let Some((layers, head)) = draft_head(checkpoint, &spec, centred)? {
        let declared = &checkpoint.config["arch"]["mtp"];
        arch["mtp"] = if declared.is_object() { declared.clone() } else { json!({"num_layers": layers}) };
        tensors.extend(head);
        skipped.retain(|what| !what.starts_with(MTP));
    }
    Ok(Export { arch, tensors, model: Model { skipped, ..model } })
}

/// The layers and tensors of a multi-token prediction head, if it is whole and has nothing unknown in it.
fn draft_head(checkpoint: &Checkpoint, spec: &Spec, centred: bool) -> Result<Option<(usize, Tensors)>> {
    const OWN: [(&str, Role); 4] =
        [("enorm", Role::Vector), ("hnorm", Role::Vector), ("eh_proj", Role::Projection), ("norm", Role::Vector)];
    let mut walk =
        Walk { spec, stored: crate::draft_head::stored(checkpoint, spec)?, centred, layer: 0, out: Vec::new() };
    let mut layers = 0;
    while walk.stored.shape(&format!("model.layers.{layers}.input_layernorm.weight")).is_some() {
        walk.layer(layers)?;
        layers += 1;
    }
    let inside = |(tensor, role): &(Tensor, Role)| (tensor.renamed(tensor.name().replacen('.', ".mtp.", 1)), *role);
    let mut tensors: Vec<_> = walk.out.iter().map(inside).collect();
    for (name, role) in OWN {
        let Some(tensor) = walk.take(&format!("mtp.{name}.weight")) else { return Ok(None) };
        tensors.push((tensor.renamed(format!("model.mtp.{name}.weight")), role));
    }
    let sound = |(tensor, role): &(Tensor, Role)| *role == Role::Vector || tensor.shape().len() == 2;
    Ok((layers > 0 && tensors.iter().all(sound) && walk.stored.finish("").is_ok()).then_some((layers, tensors)))
}

struct Walk<'a> {
    spec: &'a Spec,
    stored: Stored<'a>,
    /// Whether the gains are to be stored less 1.
    centred: bool,
    layer: usize,
    out: Tensors,
}

impl Walk<'_> {
    fn layer(&mut self, layer: usize) -> Result<()> {
        self.layer = layer;
        // One GGUF name stands for both of the first two, and the delta net's is no stack.
        let delta = self.spec.delta.as_ref().filter(|delta| delta.layers.contains(layer));
        let keys = self.spec.attention.kv_heads * self.spec.attention.head_dim;
        match delta {
            None => self.unstack(Part::QueryKeyValue, &[Part::Query, Part::Key, Part::Value], keys)?,
            Some(delta) => {
                self.unstack(Part::DeltaQkvZ, &[Part::DeltaQkv, Part::DeltaZ], delta.value_heads * delta.value_dim)?;
                self.unstack(Part::DeltaBA, &[Part::DeltaB, Part::DeltaA], delta.value_heads)?;
            }
        }
        let wanted = |part: &&Part| self.spec.output_norms || !matches!(part, Part::MixerOutputNorm);
        LAYER.iter().filter(wanted).collect::<Vec<_>>().into_iter().try_for_each(|&part| self.part(part))?;

        self.unpack(Part::ExpertsGateUp, &[Side::Gate, Side::Up])?;
        for side in [Side::Gate, Side::Up, Side::Down] {
            self.unpack(Part::Experts(side), &[side])?;
            for expert in 0.. {
                let Some(tensor) = self.weight(Part::Expert(expert, side)) else { break };
                self.put(Part::Expert(expert, side), tensor, false)?;
            }
        }
        Ok(())
    }

    /// A part that is stored on its own, if it is, and its bias.
    fn part(&mut self, part: Part) -> Result<()> {
        self.weight(part).map_or(Ok(()), |tensor| self.put(part, tensor, false))?;
        self.bias(part).map_or(Ok(()), |tensor| self.put(part, tensor, true))
    }

    /// Parts that are stored one after another. All but the first have `later` rows.
    fn unstack(&mut self, stack: Part, parts: &[Part], later: usize) -> Result<()> {
        let Some(matrix) = self.weight(stack).map(|tensor| tensor.matrix()).transpose()? else { return Ok(()) };
        let bias = self.bias(stack).map(|tensor| tensor.to_f32()).transpose()?;
        let mut start = 0;
        for (i, &part) in parts.iter().enumerate() {
            let end = matrix.rows() - (parts.len() - 1 - i) * later;
            self.put(part, view(matrix.slice_rows(start..end)?)?, false)?;
            if let Some(bias) = &bias {
                self.put(part, Tensor::from_f32("", vec![end - start], &bias[start..end]), true)?;
            }
            start = end;
        }
        Ok(())
    }

    /// Experts that are stored as `[experts, the rows of each side in turn, cols]`.
    fn unpack(&mut self, packed: Part, sides: &[Side]) -> Result<()> {
        let Some(tensor) = self.weight(packed) else { return Ok(()) };
        let count = if let [count, _, _] = *tensor.shape() { count } else { 1 };
        let matrix = tensor.matrix()?;
        let rows = matrix.rows() / count / sides.len();
        for (i, &side) in sides.iter().enumerate() {
            for expert in 0..count {
                let start = (expert * sides.len() + i) * rows;
                self.put(Part::Expert(expert, side), view(matrix.slice_rows(start..start + rows)?)?, false)?;
            }
        }
        Ok(())
    }

    /// Undoes what the file's layout did to a part, and keeps it under CMF's name.
    fn put(&mut self, part: Part, tensor: Tensor, is_bias: bool) -> Result<()> {
        use Part::*;
        let namer = if self.spec.output_norms { hf::name_with_output_norms } else { hf::LAYOUT.name };
        let name = namer(part, self.layer).expect("CMF names every part that is walked");
        let name = if is_bias { name.replace(".weight", ".bias") } else { name };
        let is_gain =
            matches!(part, FinalNorm | MixerNorm | MixerOutputNorm | FfnNorm | FfnOutputNorm | QueryNorm | KeyNorm);
        let role = match part {
            _ if is_bias || is_gain => Role::Vector,
            DeltaConv | DeltaDecay | DeltaBias | DeltaNorm | RouterBias => Role::Vector,
            DeltaA | DeltaB | Router | SharedWeight => Role::Sensitive,
            Embedding | Head => Role::Table,
            _ => Role::Projection,
        };
        let layout = self.spec.layout;
        let tensor = if role == Role::Vector {
            let mut values = tensor.to_f32()?;
            let taps = if part == DeltaConv { self.spec.delta.as_ref().map_or(1, |delta| delta.taps) } else { 1 };
            let len = values.len() / taps;
            if let Some(order) = layout.order(self.spec, part, len) {
                values = order.iter().flat_map(|i| &values[i * taps..][..taps]).copied().collect();
            }
            if is_gain && self.centred && !layout.centred_gains {
                values.iter_mut().for_each(|gain| *gain -= 1.0);
            } else if part == DeltaDecay && !layout.log_decay {
                values.iter_mut().for_each(|rate| *rate = (-f64::from(*rate)).ln().max(-200.0) as f32);
            }
            ensure!(len * taps == values.len(), "tensor {} is not {taps} taps for each channel", tensor.name());
            Tensor::from_f32(name, if part == DeltaConv { vec![len, 1, taps] } else { vec![len] }, &values)
        } else {
            let matrix = tensor.matrix()?;
            match layout.order(self.spec, part, if part == DeltaOut { matrix.cols() } else { matrix.rows() }) {
                Some(order) if part == DeltaOut => Tensor::view(name, matrix, Some(order))?,
                Some(order) => Tensor::view(name, matrix.select_rows(order.iter().copied())?, None)?,
                None if tensor.shape().len() == 2 => tensor.renamed(name),
                None => Tensor::view(name, matrix, None)?,
            }
        };
        self.out.push((tensor, role));
        Ok(())
    }

    fn weight(&mut self, part: Part) -> Option<Tensor> {
        self.take(&(self.spec.layout.name)(part, self.layer)?)
    }

    fn bias(&mut self, part: Part) -> Option<Tensor> {
        self.take(&format!("{}.bias", (self.spec.layout.name)(part, self.layer)?.strip_suffix(".weight")?))
    }

    /// Building the model has checked the shapes already.
    fn take(&mut self, name: &str) -> Option<Tensor> {
        self.stored.remove(name).cloned()
    }
}

fn view(matrix: Matrix) -> Result<Tensor> {
    Ok(Tensor::view(matrix.name().to_owned(), matrix, None)?)
}

fn same_values(a: &Tensor, b: &Tensor) -> Result<bool> {
    let (a, b) = (a.matrix()?.open()?, b.matrix()?.open()?);
    let (mut left, mut right) = (vec![0.0; a.cols()], vec![0.0; a.cols()]);
    Ok((0..a.rows()).all(|row| {
        a.take_rows(row, &mut left);
        b.take_rows(row, &mut right);
        left == right
    }))
}
