//! The calls to Core ML.

use crate::program::{NAMES, write_package};
use half::f16;
use lowbeam_place::half::{Form, Sides, Unit};
use lowbeam_plan::{Error, Result, ensure};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyObject, ProtocolObject};
use objc2::{AnyThread, available};
use objc2_core_ml::{
    MLComputeUnits, MLDictionaryFeatureProvider, MLFeatureProvider, MLFeatureValue, MLModel, MLModelConfiguration,
    MLMultiArray, MLMultiArrayDataType,
};
use objc2_foundation::{NSArray, NSDictionary, NSError, NSNumber, NSString, NSURL};
use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

pub struct NeuralEngine {
    form: Form,
    programs: Mutex<HashMap<Sides, Program>>,
}

struct Program {
    model: Retained<MLModel>,
    /// Where Core ML has put what it compiled.
    compiled: Option<PathBuf>,
}

// SAFETY: Core ML lets any one thread at a time use a model, and the mutex sees to that.
unsafe impl Send for Program {}

impl Drop for Program {
    fn drop(&mut self) {
        self.compiled.iter().for_each(|folder| _ = std::fs::remove_dir_all(folder));
    }
}

fn failure(error: Retained<NSError>) -> Error {
    Error::new(format!("Core ML says: {}", error.localizedDescription()))
}

impl NeuralEngine {
    pub fn new(form: Form) -> Result<Self> {
        ensure!(cfg!(target_arch = "aarch64"), "only Apple silicon has a Neural Engine");
        let recent = if form == Form::Int8 { available!(macos = 26.0) } else { available!(macos = 13.0) };
        ensure!(recent, "this macOS is too old for it: update to 13 or later");
        Ok(Self { form, programs: Mutex::default() })
    }

    fn compile(&self, sides: Sides) -> Result<Program> {
        let unwritable = |cause| Error::new(format!("cannot write to the temporary folder ({cause}): set TMPDIR"));
        let folder = tempfile::tempdir().map_err(unwritable)?;
        let package = folder.path().join("product.mlpackage");
        write_package(&package, sides).map_err(unwritable)?;
        let url = NSURL::fileURLWithPath(&NSString::from_str(&package.to_string_lossy()));
        // SAFETY: these calls take only live objects. The call that blocks is deprecated for the sake of user interfaces.
        #[allow(deprecated)]
        unsafe {
            let (compiled, configuration) =
                (MLModel::compileModelAtURL_error(&url).map_err(failure)?, MLModelConfiguration::new());
            configuration.setComputeUnits(MLComputeUnits::CPUAndNeuralEngine);
            let model =
                MLModel::modelWithContentsOfURL_configuration_error(&compiled, &configuration).map_err(failure)?;
            Ok(Program { model, compiled: compiled.path().map(|path| path.to_string().into()) })
        }
    }
}

/// # Safety
/// The bytes must outlive the result, which must only be read.
unsafe fn view(bytes: &[u8], form: Form, [rows, columns]: [usize; 2]) -> Result<Retained<MLFeatureValue>> {
    assert_eq!(bytes.len(), rows * columns * form.bytes());
    let list = |numbers: [usize; 2]| NSArray::from_retained_slice(&numbers.map(NSNumber::new_usize));
    let kind = if form == Form::Int8 { MLMultiArrayDataType::Int8 } else { MLMultiArrayDataType::Float16 };
    // SAFETY: the shape and the strides cover just these bytes, which Core ML is not to free.
    unsafe {
        let (start, shape, strides) = (NonNull::from(bytes).cast(), list([rows, columns]), list([columns, 1]));
        MLMultiArray::initWithDataPointer_shape_dataType_strides_deallocator_error(
            MLMultiArray::alloc(),
            start,
            &shape,
            kind,
            &strides,
            None,
        )
        .map(|array| MLFeatureValue::featureValueWithMultiArray(&array))
        .map_err(failure)
    }
}

/// Copies out a result, whose rows Core ML may have padded.
fn copy(array: &MLMultiArray, Sides { rows, outputs, .. }: Sides, out: &mut [f16]) -> Result<()> {
    let numbers = |list: Retained<NSArray<NSNumber>>| {
        (0..list.count()).map(|at| list.objectAtIndex(at).as_usize()).collect::<Vec<_>>()
    };
    // SAFETY: the array is alive, and is read only within the shape and the strides that it reports.
    #[allow(deprecated)]
    unsafe {
        let (shape, strides) = (numbers(array.shape()), numbers(array.strides()));
        let expected =
            array.dataType() == MLMultiArrayDataType::Float16 && shape == [rows, outputs] && strides.get(1) == Some(&1);
        ensure!(expected, "Core ML returned an array of shape {shape:?} and strides {strides:?}");
        for (row, out) in out.chunks_exact_mut(outputs).take(rows).enumerate() {
            out.copy_from_slice(std::slice::from_raw_parts(
                array.dataPointer().cast::<f16>().as_ptr().add(row * strides[0]),
                outputs,
            ));
        }
    }
    Ok(())
}

impl Unit for NeuralEngine {
    fn describe(&self) -> String {
        format!("ane (Core ML, {} weights)", if self.form == Form::Int8 { "int8" } else { "f16" })
    }

    fn form(&self) -> Form {
        self.form
    }

    fn longest_side(&self) -> usize {
        16_384
    }

    fn multiply(&self, sides: Sides, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()> {
        autoreleasepool(|_| {
            let mut programs = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
            let program = match programs.entry(sides) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.compile(sides)?),
            };
            let names = NAMES.map(NSString::from_str);
            // SAFETY: a prediction only reads its inputs, and the views of them end with this pool.
            let result = unsafe {
                let x = view(bytemuck::cast_slice(x), Form::F16, [sides.rows, sides.inputs])?;
                let weights = view(weights, sides.form, [sides.outputs, sides.inputs])?;
                let inputs =
                    NSDictionary::<NSString, AnyObject>::from_slices(&[&*names[0], &*names[1]], &[&x, &weights]);
                let inputs = MLDictionaryFeatureProvider::initWithDictionary_error(
                    MLDictionaryFeatureProvider::alloc(),
                    &inputs,
                );
                let outputs =
                    program.model.predictionFromFeatures_error(ProtocolObject::from_ref(&*inputs.map_err(failure)?));
                outputs.map_err(failure)?.featureValueForName(&names[2]).and_then(|value| value.multiArrayValue())
            };
            copy(&*result.ok_or(Error::new("Core ML returned no array"))?, sides, out)
        })
    }
}
