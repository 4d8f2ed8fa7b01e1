//! The calls to Core ML: it compiles a program for each shape of matmul, and runs it on the caller's memory.

use crate::program::{ACTIVATIONS, RESULT, WEIGHTS, write_package};
use half::f16;
use lowbeam_place::f16_matmul::{MatmulShape, MatmulUnit, WeightFormat};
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

/// The Neural Engine takes no tensor with a longer side.
const LONGEST_SIDE: usize = 16_384;

pub struct NeuralEngine {
    narrowest_format: WeightFormat,
    /// The programs compiled so far. Each is for one shape.
    programs: Mutex<HashMap<MatmulShape, Program>>,
}

impl NeuralEngine {
    pub fn new(narrowest_format: WeightFormat) -> Result<Self> {
        ensure!(cfg!(target_arch = "aarch64"), "only Apple silicon has a Neural Engine");
        let is_supported = match narrowest_format {
            WeightFormat::Int8 => available!(macos = 26.0),
            WeightFormat::F16 => available!(macos = 13.0),
        };
        ensure!(is_supported, "this macOS is too old for it: update to 13 or later");
        Ok(Self { narrowest_format, programs: Mutex::default() })
    }
}

impl MatmulUnit for NeuralEngine {
    fn describe(&self) -> String {
        let format = match self.narrowest_format {
            WeightFormat::Int8 => "int8",
            WeightFormat::F16 => "f16",
        };
        format!("ane (Core ML, {format} weights)")
    }

    fn narrowest_format(&self) -> WeightFormat {
        self.narrowest_format
    }

    fn longest_side(&self) -> usize {
        LONGEST_SIDE
    }

    fn multiply(&self, shape: MatmulShape, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()> {
        autoreleasepool(|_| {
            let mut programs = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
            let program = match programs.entry(shape) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Program::compile(shape)?),
            };
            let activations_name = NSString::from_str(ACTIVATIONS);
            let weights_name = NSString::from_str(WEIGHTS);
            let result_name = NSString::from_str(RESULT);
            // SAFETY: a prediction only reads its inputs, and the views of them end with this pool.
            let result = unsafe {
                let x = view(bytemuck::cast_slice(x), WeightFormat::F16, [shape.rows, shape.inputs])?;
                let weights = view(weights, shape.weight_format, [shape.outputs, shape.inputs])?;
                let inputs = NSDictionary::<NSString, AnyObject>::from_slices(
                    &[&*activations_name, &*weights_name],
                    &[&x, &weights],
                );
                let inputs = MLDictionaryFeatureProvider::initWithDictionary_error(
                    MLDictionaryFeatureProvider::alloc(),
                    &inputs,
                );
                let inputs = inputs.map_err(failure)?;
                let outputs = program.model.predictionFromFeatures_error(ProtocolObject::from_ref(&*inputs));
                outputs.map_err(failure)?.featureValueForName(&result_name).and_then(|value| value.multiArrayValue())
            };
            let result = result.ok_or_else(|| Error::new("Core ML returned no array"))?;
            copy_result(&result, shape, out)
        })
    }
}

/// A matmul of one shape, compiled and loaded.
struct Program {
    model: Retained<MLModel>,
    /// The temporary folder in which Core ML has put what it compiled.
    compiled_folder: Option<PathBuf>,
}

// SAFETY: Core ML lets any one thread at a time use a model, and the mutex around the programs sees to that.
unsafe impl Send for Program {}

impl Program {
    fn compile(shape: MatmulShape) -> Result<Self> {
        let unwritable = |cause| Error::new(format!("cannot write to the temporary folder ({cause}): set TMPDIR"));
        let folder = tempfile::tempdir().map_err(unwritable)?;
        let package = folder.path().join("matmul.mlpackage");
        write_package(&package, shape).map_err(unwritable)?;
        let url = NSURL::fileURLWithPath(&NSString::from_str(&package.to_string_lossy()));
        // The call that compiles is deprecated only because it blocks, which would stall a user interface.
        // SAFETY: these calls take only live objects.
        #[allow(deprecated)]
        unsafe {
            let compiled = MLModel::compileModelAtURL_error(&url).map_err(failure)?;
            let configuration = MLModelConfiguration::new();
            configuration.setComputeUnits(MLComputeUnits::CPUAndNeuralEngine);
            let model =
                MLModel::modelWithContentsOfURL_configuration_error(&compiled, &configuration).map_err(failure)?;
            Ok(Self { model, compiled_folder: compiled.path().map(|path| path.to_string().into()) })
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(folder) = &self.compiled_folder {
            let _ = std::fs::remove_dir_all(folder);
        }
    }
}

fn failure(error: Retained<NSError>) -> Error {
    Error::new(format!("Core ML says: {}", error.localizedDescription()))
}

/// Shows a row-major matrix to Core ML without copying it.
///
/// # Safety
/// The bytes must outlive the result, which must only be read.
unsafe fn view(bytes: &[u8], format: WeightFormat, [rows, columns]: [usize; 2]) -> Result<Retained<MLFeatureValue>> {
    assert_eq!(bytes.len(), rows * columns * format.bytes());
    let ns_array = |numbers: [usize; 2]| NSArray::from_retained_slice(&numbers.map(NSNumber::new_usize));
    let shape = ns_array([rows, columns]);
    let strides = ns_array([columns, 1]);
    let data_type = match format {
        WeightFormat::Int8 => MLMultiArrayDataType::Int8,
        WeightFormat::F16 => MLMultiArrayDataType::Float16,
    };
    // SAFETY: the shape and the strides cover just these bytes. With no deallocator, Core ML does not free them.
    unsafe {
        MLMultiArray::initWithDataPointer_shape_dataType_strides_deallocator_error(
            MLMultiArray::alloc(),
            NonNull::from(bytes).cast(),
            &shape,
            data_type,
            &strides,
            None,
        )
        .map(|array| MLFeatureValue::featureValueWithMultiArray(&array))
        .map_err(failure)
    }
}

/// Copies out a result, whose rows Core ML may have padded.
fn copy_result(array: &MLMultiArray, MatmulShape { rows, outputs, .. }: MatmulShape, out: &mut [f16]) -> Result<()> {
    let to_vec = |list: Retained<NSArray<NSNumber>>| {
        (0..list.count()).map(|index| list.objectAtIndex(index).as_usize()).collect::<Vec<_>>()
    };
    // SAFETY: the array is alive, and is read only within the shape and the strides that it reports.
    #[allow(deprecated)]
    unsafe {
        let shape = to_vec(array.shape());
        let strides = to_vec(array.strides());
        let is_expected =
            array.dataType() == MLMultiArrayDataType::Float16 && shape == [rows, outputs] && strides.get(1) == Some(&1);
        ensure!(is_expected, "Core ML returned an array of shape {shape:?} and strides {strides:?}");
        for (row, out_row) in out.chunks_exact_mut(outputs).take(rows).enumerate() {
            let start = array.dataPointer().cast::<f16>().as_ptr().add(row * strides[0]);
            out_row.copy_from_slice(std::slice::from_raw_parts(start, outputs));
        }
    }
    Ok(())
}
