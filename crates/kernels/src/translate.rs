//! Validating WGSL for a platform, and translating it with naga.

use std::iter;

use lowbeam_error::ensure;
use naga::{
    AddressSpace, GlobalVariable, Module, ShaderStage, SourceLocation, StorageAccess,
    back::{hlsl, msl, spv},
    valid::{Capabilities, ModuleInfo, ValidationFlags, Validator},
};

use crate::{Error, Feature, Language, Platform, Result};

const ENTRY_POINT: &str = "main_kernel";
/// A Metal function can take 31 buffers, and one of them holds the others' lengths.
const MAX_METAL_BINDINGS: u32 = 30;

/// The result of one of naga's back ends, each of which has an error type of its own.
type Translated<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A compute shader that is valid on some platform, and within its limits.
pub(crate) struct Shader<'a> {
    /// The kernel's name, for errors.
    name: &'a str,
    wgsl: &'a str,
    module: Module,
    info: ModuleInfo,
}

impl<'a> Shader<'a> {
    pub fn new(name: &'a str, wgsl: &'a str, platform: &Platform) -> Result<Self> {
        let module =
            naga::front::wgsl::parse_str(wgsl).map_err(|error| wrong_wgsl(name, error.location(wgsl), &error))?;
        let info = validate(name, wgsl, &module, platform)?;
        let shader = Self { name, wgsl, module, info };
        shader.check_interface()?;
        shader.check_limits(platform)?;
        Ok(shader)
    }

    fn check_interface(&self) -> Result<()> {
        let name = self.name;
        let is_main_kernel =
            |entry: &naga::EntryPoint| entry.name == ENTRY_POINT && entry.stage == ShaderStage::Compute;
        ensure!(
            matches!(&self.module.entry_points[..], [entry] if is_main_kernel(entry)),
            Error::invalid(format!("{name} must have one entry point: `@compute fn {ENTRY_POINT}`"))
        );
        ensure!(
            self.module.overrides.is_empty(),
            Error::invalid(format!("{name} has an `override`: make it a parameter"))
        );
        Ok(())
    }

    fn check_limits(&self, platform: &Platform) -> Result<()> {
        let check = |amount: usize, unit: &str, limit: usize| -> Result<()> {
            let message = || format!("{} has {amount} {unit} in a workgroup, past the limit of {limit}", self.name);
            ensure!(amount <= limit, Error::unsupported(message()));
            Ok(())
        };
        let workgroup_size = self.module.entry_points[0].workgroup_size;
        let threads = workgroup_size.iter().fold(1usize, |threads, &side| threads.saturating_mul(side as usize));
        check(threads, "threads", platform.max_threads)?;

        let shared = self.used_globals().filter(|global| global.space == AddressSpace::WorkGroup);
        let shared_bytes = shared.map(|global| self.module.types[global.ty].inner.size(self.module.to_ctx()) as usize);
        check(shared_bytes.sum(), "bytes of shared memory", platform.max_shared_bytes)
    }

    /// The global variables that the entry point uses.
    fn used_globals(&self) -> impl Iterator<Item = &GlobalVariable> {
        let uses = self.info.get_entry_point(0);
        self.module.global_variables.iter().filter(|(handle, _)| !uses[*handle].is_empty()).map(|(_, global)| global)
    }

    /// The code in a language: text, or the little-endian words of SPIR-V.
    pub fn translate(&self, language: Language) -> Result<Vec<u8>> {
        let code = match language {
            Language::Wgsl => Ok(self.wgsl.into()),
            Language::Msl => self.msl().map(String::into_bytes),
            Language::Hlsl => self.hlsl().map(String::into_bytes),
            Language::SpirV => self.spirv(),
            Language::Cuda => Err("it has no CUDA source, and WGSL does not translate to CUDA".into()),
        };
        code.map_err(|cause| {
            Error::unsupported(format!("{} cannot be {language}: {}", self.name, describe_chain(&*cause)))
        })
    }

    /// Binding `n` is buffer `n`, and the buffers' lengths follow the last.
    fn msl(&self) -> Translated<String> {
        let mut resources = msl::EntryPointResources { sizes_buffer: Some(0), ..Default::default() };
        for global in self.used_globals() {
            let Some(binding) = global.binding else { continue };
            if binding.group != 0 || binding.binding >= MAX_METAL_BINDINGS {
                return Err(format!("its bindings must be in group 0 and below {MAX_METAL_BINDINGS}").into());
            }
            let mutable =
                matches!(global.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE));
            let slot = binding.binding as u8;
            resources.resources.insert(binding, msl::BindTarget { buffer: Some(slot), mutable, ..Default::default() });
            resources.sizes_buffer = resources.sizes_buffer.max(Some(slot + 1));
        }
        let options = msl::Options {
            lang_version: (3, 0),
            per_entry_point_map: [(ENTRY_POINT.to_owned(), resources)].into(),
            fake_missing_bindings: false,
            ..Default::default()
        };
        let (text, info) = msl::write_string(&self.module, &self.info, &options, &Default::default())?;
        // naga reports a failure of the entry point here, and not in its result.
        for name in info.entry_point_names {
            name?;
        }
        Ok(text)
    }

    /// Binding `n` is register `n`. HLSL does not know the size of the grid, which comes in `b0` of space 1.
    fn hlsl(&self) -> Translated<String> {
        let grid_binding =
            self.wgsl.contains("num_workgroups").then(|| hlsl::BindTarget { space: 1, ..Default::default() });
        let options = hlsl::Options {
            shader_model: hlsl::ShaderModel::V6_5,
            special_constants_binding: grid_binding,
            ..Default::default()
        };
        let pipeline = hlsl::PipelineOptions::default();
        let mut text = String::new();
        let info = hlsl::Writer::new(&mut text, &options, &pipeline).write(&self.module, &self.info, None)?;
        // naga reports a failure of the entry point here, and not in its result.
        for name in info.entry_point_names {
            name?;
        }
        Ok(text)
    }

    fn spirv(&self) -> Translated<Vec<u8>> {
        // The default flags differ between debug and release builds, and so would the hash.
        let options = spv::Options { lang_version: (1, 5), flags: spv::WriterFlags::empty(), ..Default::default() };
        Ok(spv::write_vec(&self.module, &self.info, &options, None)?.into_iter().flat_map(u32::to_le_bytes).collect())
    }
}

/// Validates a module for a platform. The error says whether the kernel is wrong, or which feature the platform lacks.
fn validate(name: &str, wgsl: &str, module: &Module, platform: &Platform) -> Result<ModuleInfo> {
    let validator = |capabilities| Validator::new(ValidationFlags::all(), capabilities);
    let cause = match validator(platform.capabilities).validate(module) {
        Ok(info) => return Ok(info),
        Err(error) => describe_chain(&error),
    };
    if let Err(error) = validator(Capabilities::all()).validate(module) {
        return Err(wrong_wgsl(name, error.location(wgsl), &error));
    }
    for feature in Feature::ALL {
        let is_used = validator(Capabilities::all() - feature.capabilities()).validate(module).is_err();
        if is_used {
            platform.check_feature(name, feature)?;
        }
    }
    Err(Error::unsupported(format!("{name} cannot be {}: {cause}", platform.language)))
}

fn wrong_wgsl(name: &str, location: Option<SourceLocation>, error: &dyn std::error::Error) -> Error {
    let line = location.map(|location| format!(" at line {}", location.line_number)).unwrap_or_default();
    Error::invalid(format!("the WGSL of {name} is wrong{line}: {}", describe_chain(error)))
}

/// An error and its causes, in one line.
fn describe_chain(error: &dyn std::error::Error) -> String {
    iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
