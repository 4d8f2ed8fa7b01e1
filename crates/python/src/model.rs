use crate::{
    generation::Generation,
    options::Keywords,
    raised,
    waiting::{apart, block_on},
};
use lowbeam::{Cancel, Message};
use pyo3::{prelude::*, types::PyByteArray};
use std::path::PathBuf;

#[pyclass(frozen, module = "lowbeam._native")]
pub struct Model(lowbeam::Model);

impl Model {
    /// Tokenizing a long text, or compiling a schema, takes a while too.
    fn run<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(lowbeam::Model) -> lowbeam::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.0.clone();
        apart(py, move || work(model))?.map_err(raised)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, source: PathBuf, options: &str) -> PyResult<Self> {
        let mut keywords = Keywords::new(options)?;
        let builder = keywords.builder()?.on_progress(lowbeam_cli::download_bars());
        keywords.finish("Model")?;
        apart(py, move || builder.load(source))?.map(Self).map_err(raised)
    }

    fn skill(&self, py: Python, source: PathBuf) -> PyResult<Self> {
        self.run(py, move |model| model.skill(source)).map(Self)
    }

    /// The device, the context, the vocabulary, the notes and the names of the file's skills.
    fn facts(&self) -> (&str, usize, usize, &[String], Vec<&str>) {
        (self.0.device(), self.0.context(), self.0.vocabulary(), self.0.notes(), self.0.skills())
    }

    fn encode(&self, py: Python, text: String) -> PyResult<Vec<u32>> {
        self.run(py, move |model| model.tokenizer()?.encode(&text))
    }

    fn decode(&self, ids: Vec<u32>) -> PyResult<String> {
        Ok(self.0.tokenizer().map_err(raised)?.decode(&ids))
    }

    fn complete(&self, py: Python, ids: Vec<u32>, options: &str) -> PyResult<Generation> {
        let mut keywords = Keywords::new(options)?;
        let cancel = Cancel::new();
        let options = keywords.generate()?.cancel(&cancel);
        keywords.finish("a raw prompt")?;
        self.run(py, move |model| model.complete_ids(&ids, &options)).map(|own| Generation::new(own, cancel))
    }

    fn reply(&self, py: Python, messages: &str, options: &str) -> PyResult<Generation> {
        let mut keywords = Keywords::new(options)?;
        let (cancel, conversation) =
            (Cancel::new(), keywords.conversation(Message::parse_list(messages).map_err(raised)?)?);
        let options = keywords.generate()?.cancel(&cancel);
        keywords.finish("a chat")?;
        self.run(py, move |model| model.reply(&conversation, &options)).map(|own| Generation::new(own, cancel))
    }

    /// The rows' f32 numbers, one after another.
    fn logits<'py>(&self, py: Python<'py>, ids: Vec<u32>, first: usize) -> PyResult<Bound<'py, PyByteArray>> {
        let (mut rows, numbers) = (self.0.logits(&ids, first).map_err(raised)?, PyByteArray::new(py, &[]));
        while let Some(row) = block_on(py, |context| rows.poll_row(context))? {
            numbers.call_method1("extend", (bytemuck::cast_slice::<_, u8>(&row.map_err(raised)?),))?;
            py.check_signals()?;
        }
        Ok(numbers)
    }
}
