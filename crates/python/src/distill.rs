//! The files of a distillation, for `python/lowbeam/_distill`. Arrays cross as the bytes of their numbers.

use crate::{
    errors::{exception, to_exception},
    waiting::run_on_thread,
};
use lowbeam::{
    ErrorKind, Tokenizer,
    internal::{self, PlaneValues, TrainablePlane},
};
use pyo3::{buffer::PyBuffer, prelude::*, types::PyByteArray};
use std::path::PathBuf;

#[pyclass(module = "lowbeam._native")]
pub struct Distillation {
    inner: internal::Distillation,
    tokenizer: Tokenizer,
}

/// A [`TrainablePlane`], with arrays of f32.
#[pyclass(frozen, get_all, module = "lowbeam._native")]
pub struct Plane {
    rows: usize,
    cols: usize,
    /// The name of an [`Alphabet`](internal::Alphabet)'s variant.
    alphabet: String,
    levels: Py<PyByteArray>,
    scales: Py<PyByteArray>,
    col_factors: Py<PyByteArray>,
    outliers: Vec<(usize, f32)>,
}

impl Plane {
    fn new(py: Python, plane: TrainablePlane) -> Self {
        let array = |values: &[f32]| PyByteArray::new(py, bytemuck::cast_slice(values)).unbind();
        Self {
            rows: plane.rows,
            cols: plane.cols,
            alphabet: format!("{:?}", plane.alphabet),
            levels: array(&plane.values.levels),
            scales: array(&plane.values.scales),
            col_factors: array(&plane.values.col_factors),
            outliers: plane.outliers,
        }
    }
}

#[pymethods]
impl Distillation {
    #[new]
    fn new(py: Python, student: PathBuf, teacher: PathBuf, output: PathBuf) -> PyResult<Self> {
        let open = move || {
            let inner = internal::Distillation::open(&student, &teacher, &output, lowbeam_cli::download_bars())?;
            Ok(Self { tokenizer: inner.tokenizer()?, inner })
        };
        run_on_thread(py, open)?.map_err(to_exception)
    }

    #[getter]
    fn notes(&self) -> Vec<String> {
        self.inner.notes()
    }

    #[getter]
    fn student_file(&self) -> PathBuf {
        self.inner.student_file().into()
    }

    #[getter]
    fn teacher_folder(&self) -> PathBuf {
        self.inner.teacher_folder().into()
    }

    #[getter]
    fn context(&self) -> usize {
        self.inner.context()
    }

    #[getter]
    fn bos(&self) -> Option<u32> {
        self.tokenizer.bos()
    }

    #[getter]
    fn tensors(&self) -> Vec<(&str, bool)> {
        self.inner.tensors()
    }

    /// The tokens of a plain text, as an array of u32.
    fn encode<'py>(&self, py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyByteArray>> {
        let ids = self.tokenizer.encode_plain(text).map_err(to_exception)?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&ids)))
    }

    fn terms(&self, py: Python, name: &str) -> PyResult<Vec<Vec<Plane>>> {
        let terms = self.inner.terms(name).map_err(to_exception)?;
        Ok(terms.into_iter().map(|term| term.into_iter().map(|plane| Plane::new(py, plane)).collect()).collect())
    }

    /// Each plane is its levels, its scales and its column factors.
    fn set_planes(&mut self, py: Python, name: &str, planes: Vec<[PyBuffer<f32>; 3]>) -> PyResult<()> {
        let mut values = Vec::new();
        for [levels, scales, col_factors] in planes {
            values.push(PlaneValues {
                levels: levels.to_vec(py)?,
                scales: scales.to_vec(py)?,
                col_factors: col_factors.to_vec(py)?,
            });
        }
        self.inner.set_planes(name, &values).map_err(to_exception)
    }

    /// Ctrl-C waits for this, so that no partial file is left.
    fn write(&self, py: Python) -> PyResult<u64> {
        py.detach(|| self.inner.write()).map_err(to_exception)
    }
}

/// Reads a text file as the command does, however it was saved.
#[pyfunction]
pub fn read_text(path: PathBuf) -> PyResult<String> {
    lowbeam_cli::read_batch_file(&path).map_err(|error| exception(ErrorKind::InvalidInput, format!("{error:#}")))
}
