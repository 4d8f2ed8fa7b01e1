//! Writes the declarations as CUDA or WGSL, for the start of a kernel's source.

use super::declare::{Declaration, DeviceStruct, Language, Type};
use super::{kernels, nested, records};
use crate::kernel::spec::{MAX_PARTS, Spec};

const CUDA_INTEGERS: &str = "\
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
";

const WGSL_ADDRESS: &str = "alias Address = vec2<u32>;\n";

/// The constants of each enum, which count from 0.
const ENUMS: [&[&str]; 4] = [
    records::CountIndex::CONSTANTS,
    nested::NormCode::CONSTANTS,
    nested::ActivationCode::CONSTANTS,
    nested::Gather::CONSTANTS,
];

/// Each record of the batch metadata, with the name from which WGSL gets `load_name` and `NAME_WORDS`.
const RECORDS: [(&str, &Declaration); 3] = [
    ("row", records::RowRecord::DECLARATION),
    ("span", records::SpanRecord::DECLARATION),
    ("sample_params", records::SampleRecord::DECLARATION),
];

/// Every kernel gets all of these, because the fragments that kernels share use them. Each follows those it contains.
const NESTED: [&Declaration; 8] = [
    nested::BatchArgs::DECLARATION,
    nested::NormArgs::DECLARATION,
    nested::ActivationArgs::DECLARATION,
    nested::PartArgs::DECLARATION,
    nested::FusedConvArgs::DECLARATION,
    nested::HeadSourceArgs::DECLARATION,
    nested::KvCacheArgs::DECLARATION,
    nested::LoraSideArgs::DECLARATION,
];

/// The arguments of a spec's kernel.
pub fn declaration_of(spec: &Spec, language: Language) -> &'static Declaration {
    match spec {
        Spec::Gemv(_) if language == Language::Cuda => kernels::CudaGemvArgs::DECLARATION,
        Spec::Gemv(_) => kernels::WgslGemvArgs::DECLARATION,
        Spec::Gemm(_) => kernels::GemmArgs::DECLARATION,
        Spec::Prepare { .. } => kernels::PrepareArgs::DECLARATION,
        Spec::Shrink { .. } | Spec::Expand => kernels::LoraArgs::DECLARATION,
        Spec::Attention(_) | Spec::Merge { .. } => kernels::AttentionArgs::DECLARATION,
        Spec::StoreKv(_) => kernels::StoreKvArgs::DECLARATION,
        Spec::IndexKeys(_) | Spec::ScoreBlocks(_) | Spec::SelectBlocks(_) => kernels::IndexerArgs::DECLARATION,
        Spec::Spread { .. } => kernels::SpreadArgs::DECLARATION,
        Spec::Mix | Spec::StreamGate => kernels::MixArgs::DECLARATION,
        Spec::RopeTable => kernels::RopeTableArgs::DECLARATION,
        Spec::Rope => kernels::RopeArgs::DECLARATION,
        Spec::Conv { .. } => kernels::ConvArgs::DECLARATION,
        Spec::Delta { .. } | Spec::DeltaChunks { .. } | Spec::DeltaScan { .. } => kernels::DeltaArgs::DECLARATION,
        Spec::Embed(_) => kernels::EmbedArgs::DECLARATION,
        Spec::Elementwise { .. } => kernels::ElementwiseArgs::DECLARATION,
        Spec::Route { .. } => kernels::RouteArgs::DECLARATION,
        Spec::Sort { .. } => kernels::SortArgs::DECLARATION,
        Spec::Transform { .. } => kernels::TransformArgs::DECLARATION,
        Spec::ImageFeatures => kernels::ImageFeaturesArgs::DECLARATION,
        Spec::Regroup => kernels::RegroupArgs::DECLARATION,
        Spec::ExpertEpilogue => kernels::ExpertEpilogueArgs::DECLARATION,
        Spec::Combine => kernels::CombineArgs::DECLARATION,
        Spec::Sample => kernels::SampleArgs::DECLARATION,
        Spec::Timestamp => kernels::TimestampArgs::DECLARATION,
        Spec::Bandwidth => kernels::BandwidthArgs::DECLARATION,
    }
}

/// All that a spec's kernel shares with the host: basic types, constants, records, nested structs and its `Args`.
pub fn declarations(spec: &Spec, language: Language) -> String {
    let mut text = String::from("// What the kernel shares with the host, generated from lowbeam-gpu's kernel/args.\n");
    text += match language {
        Language::Cuda => CUDA_INTEGERS,
        Language::Wgsl => WGSL_ADDRESS,
    };
    text += &constant("HEADER_WORDS", records::HEADER_WORDS, language);
    if language == Language::Cuda {
        text += &format!("constexpr int MAX_PARTS = {MAX_PARTS};\n");
    }
    for names in ENUMS {
        for (value, name) in names.iter().enumerate() {
            text += &constant(name, value, language);
        }
    }
    for (name, record) in RECORDS {
        text += &match language {
            Language::Cuda => cuda_struct(record),
            Language::Wgsl => wgsl_record(name, record),
        };
    }
    for declaration in NESTED.into_iter().chain([declaration_of(spec, language)]) {
        match language {
            Language::Cuda => text += &cuda_struct(declaration),
            Language::Wgsl if Type::Struct(declaration).is_flattened(language) && declaration.name != "Args" => {}
            Language::Wgsl => text += &wgsl_struct(declaration),
        }
    }
    text
}

fn constant(name: &str, value: usize, language: Language) -> String {
    match language {
        Language::Cuda => format!("constexpr u32 {name} = {value};\n"),
        Language::Wgsl => format!("const {name} = {value}u;\n"),
    }
}

fn cuda_struct(declaration: &'static Declaration) -> String {
    let name = declaration.name;
    let mut text = format!("struct {name} {{\n");
    for member in declaration.members(Language::Cuda) {
        let ty = member.cuda_pointer.unwrap_or(cuda_type(member.ty));
        text += &match member.ty {
            Type::Array { len, .. } => format!("    {ty} {}[{len}];\n", member.name),
            _ => format!("    {ty} {};\n", member.name),
        };
    }
    let size = Type::Struct(declaration).size(Language::Cuda);
    text + &format!("}};\nstatic_assert(sizeof({name}) == {size}, \"the host lays {name} out differently\");\n")
}

/// For an array, this is the type of its items.
fn cuda_type(ty: Type) -> &'static str {
    match ty {
        Type::U32 => "u32",
        Type::F32 => "float",
        Type::U64 => "u64",
        Type::Struct(declaration) => declaration.name,
        Type::Array { item, .. } => cuda_type(*item),
    }
}

/// Aligning the first member pads the struct to whole multiples of 16 bytes, as a uniform needs.
fn wgsl_struct(declaration: &Declaration) -> String {
    let mut text = format!("struct {} {{\n", declaration.name);
    for member in declaration.members(Language::Wgsl) {
        let is_nested = matches!(member.ty, Type::Struct(_) | Type::Array { .. });
        let alignment = if member.offset == 0 || is_nested { "@align(16) " } else { "" };
        text += &format!("    {alignment}{}: {},\n", member.name, wgsl_type(member.ty));
    }
    text + "}\n"
}

fn wgsl_type(ty: Type) -> String {
    match ty {
        Type::U32 => "u32".into(),
        Type::F32 => "f32".into(),
        Type::U64 => "Address".into(),
        Type::Struct(declaration) => declaration.name.into(),
        Type::Array { item, wgsl_len: Some(len), .. } => format!("array<{}, {len}>", wgsl_type(*item)),
        Type::Array { item, len, .. } => format!("array<{}, {len}>", wgsl_type(*item)),
    }
}

/// A record's struct, its size, and the function that loads it with the `word` of `common/prelude.wgsl`.
fn wgsl_record(snake_name: &str, record: &'static Declaration) -> String {
    let mut fields = String::new();
    let mut loads = String::new();
    for member in record.members(Language::Cuda) {
        let word = format!("word(address, first_word + {}u)", member.offset / 4);
        if let Type::F32 = member.ty {
            fields += &format!("    {}: f32,\n", member.name);
            loads += &format!("        bitcast<f32>({word}),\n");
        } else {
            fields += &format!("    {}: u32,\n", member.name);
            loads += &format!("        {word},\n");
        }
    }
    let name = record.name;
    let words = Type::Struct(record).size(Language::Cuda) / 4;
    let size = constant(&format!("{}_WORDS", snake_name.to_uppercase()), words, Language::Wgsl);
    let signature = format!("fn load_{snake_name}(address: Address, first_word: u32) -> {name}");
    format!("struct {name} {{\n{fields}}}\n{size}{signature} {{\n    return {name}(\n{loads}    );\n}}\n")
}
