//! WGSL, validated for a platform and translated by naga.

use crate::error::require;
use crate::{Error, ErrorKind, Feature, Language, Platform, Result};
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, ShaderStage, StorageAccess};

const ENTRY: &str = "main_kernel";
/// The buffers that a Metal function can take.
const METAL_BUFFERS: u32 = 31;

pub(crate) struct Shader<'a> {
    name: &'a str,
    wgsl: &'a str,
    module: Module,
    info: ModuleInfo,
}

/// An error and its causes.
fn explain(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl<'a> Shader<'a> {
    pub fn new(name: &'a str, wgsl: &'a str, platform: &Platform) -> Result<Self> {
        let invalid = |place: Option<naga::SourceLocation>, cause: String| {
            let line = place.map(|place| format!(" at line {}", place.line_number)).unwrap_or_default();
            Error::new(ErrorKind::Invalid, format!("the WGSL of {name} is wrong{line}: {cause}"))
        };
        let module =
            naga::front::wgsl::parse_str(wgsl).map_err(|error| invalid(error.location(wgsl), explain(&error)))?;
        let validate = |capabilities| {
            let outcome = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
            outcome.map_err(|error| (error.location(wgsl), explain(&error)))
        };
        let info = validate(platform.capabilities).or_else(|(_, cause)| {
            validate(Capabilities::all()).map_err(|(place, cause)| invalid(place, cause))?;
            let used = |feature: &Feature| validate(Capabilities::all() - feature.capabilities()).is_err();
            Feature::ALL.into_iter().filter(used).try_for_each(|feature| platform.require(name, feature))?;
            Err(Error::new(ErrorKind::Unsupported, format!("{name} cannot be {}: {cause}", platform.language)))
        })?;
        let shader = Self { name, wgsl, module, info };
        shader.check_limits(platform)?;
        Ok(shader)
    }

    fn check_limits(&self, &Platform { threads: most_threads, shared_bytes: most_bytes, .. }: &Platform) -> Result<()> {
        let (name, entries) = (self.name, &self.module.entry_points);
        let sole = matches!(&entries[..], [entry] if entry.name == ENTRY && entry.stage == ShaderStage::Compute);
        require!(sole, Invalid, "{name} must have one entry point: `@compute fn {ENTRY}`");
        require!(self.module.overrides.is_empty(), Invalid, "{name} has an `override`: make it a parameter");
        let threads = entries[0].workgroup_size.iter().fold(1usize, |all, &side| all.saturating_mul(side as usize));
        require!(
            threads <= most_threads,
            Unsupported,
            "{name} has {threads} threads in a workgroup, past the limit of {most_threads}"
        );
        let shared = self.globals().filter(|global| global.space == AddressSpace::WorkGroup);
        let bytes: usize =
            shared.map(|global| self.module.types[global.ty].inner.size(self.module.to_ctx()) as usize).sum();
        require!(
            bytes <= most_bytes,
            Unsupported,
            "{name} has {bytes} bytes of shared memory in a workgroup, past the limit of {most_bytes}"
        );
        Ok(())
    }

    /// Those that the entry point uses.
    fn globals(&self) -> impl Iterator<Item = &naga::GlobalVariable> {
        let uses = self.info.get_entry_point(0);
        self.module.global_variables.iter().filter(|(handle, _)| !uses[*handle].is_empty()).map(|(_, global)| global)
    }

    /// Text, or the little-endian words of SPIR-V.
    pub fn translate(&self, language: Language) -> Result<Vec<u8>> {
        let code = match language {
            Language::Wgsl => Ok(self.wgsl.into()),
            Language::Msl => self.msl().map(String::into_bytes),
            Language::Hlsl => self.hlsl().map(String::into_bytes),
            Language::SpirV => self.spirv(),
            Language::Cuda => Err("it has no CUDA source, and WGSL does not translate to CUDA".into()),
        };
        code.map_err(|cause| {
            Error::new(ErrorKind::Unsupported, format!("{} cannot be {language}: {}", self.name, explain(&*cause)))
        })
    }

    /// Binding `n` is buffer `n`, and the buffers' lengths follow the last.
    fn msl(&self) -> Translated<String> {
        let mut resources = msl::EntryPointResources { sizes_buffer: Some(0), ..Default::default() };
        for global in self.globals() {
            let Some(binding) = global.binding else { continue };
            if binding.group != 0 || binding.binding >= METAL_BUFFERS - 1 {
                return Err(format!("its bindings must be in group 0 and below {}", METAL_BUFFERS - 1).into());
            }
            let mutable =
                matches!(global.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE));
            let slot = binding.binding as u8;
            resources.resources.insert(binding, msl::BindTarget { buffer: Some(slot), mutable, ..Default::default() });
            resources.sizes_buffer = resources.sizes_buffer.max(Some(slot + 1));
        }
        let options = msl::Options {
            lang_version: (3, 0),
            per_entry_point_map: [(ENTRY.to_owned(), resources)].into(),
            fake_missing_bindings: false,
            ..Default::default()
        };
        let (text, info) = msl::write_string(&self.module, &self.info, &options, &Default::default())?;
        info.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
        Ok(text)
    }

    /// Binding `n` is register `n`. HLSL does not know the size of the grid, which comes in `b0` of space 1.
    fn hlsl(&self) -> Translated<String> {
        let grid = self.wgsl.contains("num_workgroups").then(|| hlsl::BindTarget { space: 1, ..Default::default() });
        let options = hlsl::Options {
            shader_model: hlsl::ShaderModel::V6_5,
            special_constants_binding: grid,
            ..Default::default()
        };
        let (mut text, pipeline) = (String::new(), hlsl::PipelineOptions::default());
        let info = hlsl::Writer::new(&mut text, &options, &pipeline).write(&self.module, &self.info, None)?;
        info.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
        Ok(text)
    }

    fn spirv(&self) -> Translated<Vec<u8>> {
        // The default flags differ between debug and release builds, and so would the hash.
        let options = spv::Options { lang_version: (1, 5), flags: spv::WriterFlags::empty(), ..Default::default() };
        Ok(spv::write_vec(&self.module, &self.info, &options, None)?.into_iter().flat_map(u32::to_le_bytes).collect())
    }
}

type Translated<T> = std::result::Result<T, Box<dyn std::error::Error>>;
