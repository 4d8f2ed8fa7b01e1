//! A loaded model, which `lowbeam.Model` wraps. Each `options` is a JSON object of keyword arguments.

use crate::{
    errors::to_exception,
    generation::Generation,
    options::Keywords,
    waiting::{block_on, run_on_thread},
};
use lowbeam::{Cancel, Encoding, Message};
use pyo3::{prelude::*, types::PyByteArray};
use std::path::PathBuf;

#[pyclass(frozen, module = "lowbeam._native")]
pub struct Model(lowbeam::Model);

impl Model {
    /// Runs work without the GIL and open to Ctrl-C. Even tokenizing a long text, or compiling a schema, takes a while.
    fn run<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(lowbeam::Model) -> lowbeam::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.0.clone();
        run_on_thread(py, move || work(model))?.map_err(to_exception)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, source: PathBuf, options: &str) -> PyResult<Self> {
        let mut keywords = Keywords::new(options)?;
        let builder = keywords.take_model_builder()?.on_progress(lowbeam_cli::download_bars());
        keywords.refuse_unknown("Model")?;
        run_on_thread(py, move || builder.load(source))?.map(Self).map_err(to_exception)
    }

    fn skill(&self, py: Python, source: PathBuf) -> PyResult<Self> {
        self.run(py, move |model| model.skill(source)).map(Self)
    }

    #[getter]
    fn device(&self) -> &str {
        self.0.device()
    }

    #[getter]
    fn task(&self) -> &str {
        self.0.task().name()
    }

    #[getter]
    fn takes_images(&self) -> bool {
        self.0.takes_images()
    }

    #[getter]
    fn dimensions(&self) -> Option<usize> {
        self.0.dimensions()
    }

    #[getter]
    fn context(&self) -> usize {
        self.0.context()
    }

    #[getter]
    fn vocabulary(&self) -> usize {
        self.0.vocabulary()
    }

    #[getter]
    fn notes(&self) -> Vec<String> {
        self.0.notes().to_vec()
    }

    #[getter]
    fn skills(&self) -> Vec<&str> {
        self.0.skills()
    }

    fn encode(&self, py: Python, text: String) -> PyResult<Vec<u32>> {
        self.run(py, move |model| model.tokenizer()?.encode(&text))
    }

    fn decode(&self, ids: Vec<u32>) -> PyResult<String> {
        Ok(self.0.tokenizer().map_err(to_exception)?.decode(&ids))
    }

    /// Starts to continue a raw prompt.
    fn complete(&self, py: Python, ids: Vec<u32>, options: &str) -> PyResult<Generation> {
        let mut keywords = Keywords::new(options)?;
        let cancel = Cancel::new();
        let options = keywords.take_generate_options()?.cancel(&cancel);
        keywords.refuse_unknown("a raw prompt")?;
        let generation = self.run(py, move |model| model.complete_ids(&ids, &options))?;
        Ok(Generation::new(generation, cancel))
    }

    /// Starts to answer a JSON list of messages.
    fn reply(&self, py: Python, messages: &str, options: &str) -> PyResult<Generation> {
        let mut keywords = Keywords::new(options)?;
        let conversation = keywords.take_conversation(Message::parse_list(messages).map_err(to_exception)?)?;
        let cancel = Cancel::new();
        let options = keywords.take_generate_options()?.cancel(&cancel);
        keywords.refuse_unknown("a chat")?;
        // After Ctrl-C, the flag stops the encoding of any images.
        let started = self.run(py, move |model| model.reply(&conversation, &options));
        let generation = started.inspect_err(|_| cancel.cancel())?;
        Ok(Generation::new(generation, cancel))
    }

    /// The embeddings, as the bytes of a row-major f32 array `[texts, dimensions]`.
    fn embed<'py>(&self, py: Python<'py>, texts: Vec<String>, options: &str) -> PyResult<Bound<'py, PyByteArray>> {
        let mut keywords = Keywords::new(options)?;
        let options = keywords.take_embed_options()?;
        keywords.refuse_unknown("embed")?;
        gather_vectors(py, self.run(py, move |model| model.start_embedding(&texts, &options))?)
    }

    /// The documents' scores, as the bytes of an f32 array.
    fn rerank<'py>(
        &self,
        py: Python<'py>,
        query: String,
        documents: Vec<String>,
        options: &str,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let mut keywords = Keywords::new(options)?;
        let options = keywords.take_rerank_options()?;
        keywords.refuse_unknown("rerank")?;
        gather_vectors(py, self.run(py, move |model| model.start_reranking(&query, &documents, &options))?)
    }

    /// The logits of the positions from `first` on, as the bytes of a row-major f32 array `[positions, vocabulary]`.
    fn logits<'py>(&self, py: Python<'py>, ids: Vec<u32>, first: usize) -> PyResult<Bound<'py, PyByteArray>> {
        let mut rows = self.0.logits(&ids, first).map_err(to_exception)?;
        let bytes = PyByteArray::new(py, &[]);
        while let Some(row) = block_on(py, |context| rows.poll_row(context))? {
            let row = row.map_err(to_exception)?;
            bytes.call_method1("extend", (bytemuck::cast_slice::<f32, u8>(&row),))?;
            py.check_signals()?;
        }
        Ok(bytes)
    }
}

fn gather_vectors(py: Python, mut encoding: Encoding) -> PyResult<Bound<PyByteArray>> {
    let mut numbers = Vec::new();
    while let Some(vector) = block_on(py, |context| encoding.poll_vector(context))? {
        numbers.extend(vector.map_err(to_exception)?);
        py.check_signals()?;
    }
    Ok(PyByteArray::new(py, bytemuck::cast_slice(&numbers)))
}
