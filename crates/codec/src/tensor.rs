//! A named payload with its codec and shape.

use crate::{
    Codec, Error, Matrix, OpenMatrix, Result, Storage,
    codec::sides,
    ensure,
    layout::{
        blr::{Blr, BlrPath},
        straddles,
    },
    payload::Payload,
    random::Random,
    rows::Rows,
};
use std::{fmt, sync::Arc};

/// The most values that [`Tensor::to_f32`] expands (1 GiB). A small blr payload can claim a vast shape.
const MAX_DECODED: usize = 1 << 28;

/// A named, validated payload. Cloning is cheap.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

struct Inner {
    name: String,
    codec: Codec,
    shape: Vec<usize>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Stored(Arc<dyn Storage>),
    Random(Random),
    /// A matrix, with the order of its columns if that changes.
    View(Matrix, Option<Arc<[usize]>>),
}

impl Tensor {
    /// Checks the length and every inner table, so that no later call can go out of bounds.
    pub fn new(name: impl Into<String>, codec: Codec, shape: Vec<usize>, storage: Arc<dyn Storage>) -> Result<Self> {
        Self::checked(name.into(), codec, shape, |rows, cols| {
            let payload = Payload::new(codec, rows, cols, storage.clone())?;
            if codec.payload_len(&[rows, cols])?.is_none() {
                payload.release(0..rows);
            }
            Ok(Source::Stored(storage))
        })
    }

    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn from_f32(name: impl Into<String>, shape: Vec<usize>, values: &[f32]) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(name, Codec::F32, shape, Arc::new(bytes)).expect("the values fill the shape")
    }

    /// The sum of one path or two of the same sizes.
    pub fn from_blr(name: impl Into<String>, paths: &[BlrPath]) -> Result<Self> {
        let [rows, rank, cols] = paths.first().map_or([0; 3], |path| [&path.h, &path.l, &path.g].map(Vec::len));
        let mut bytes = Blr::new(paths.len(), rank, rows, cols)?.head(rows, cols);
        paths.iter().for_each(|path| path.write(&mut bytes));
        Self::new(name, Codec::Blr, vec![rows, cols], Arc::new(bytes))
    }

    /// A matrix as a tensor of its own, in f32, which each `open` decodes anew. Its column `i` is `columns[i]`.
    pub fn view(name: impl Into<String>, matrix: Matrix, columns: Option<Arc<[usize]>>) -> Result<Self> {
        let (cols, shown) = (matrix.cols(), columns.as_ref().map_or(matrix.cols(), |order| order.len()));
        Self::checked(name.into(), Codec::F32, vec![matrix.rows(), shown], |_, _| {
            let fits = columns.as_ref().is_none_or(|order| order.iter().all(|&i| i < cols));
            ensure!(fits, "the order of its columns does not fit {cols} of them");
            Ok(Source::View(matrix, columns))
        })
    }

    /// Verifies it, and copies it out of its file, which may then change.
    pub fn owned(&self) -> Result<Self> {
        Self::new(self.name(), self.codec(), self.shape().to_vec(), Arc::new(self.to_bytes()?))
    }

    pub fn renamed(&self, name: impl Into<String>) -> Self {
        let Inner { codec, shape, source, .. } = &*self.0;
        Tensor(Arc::new(Inner { name: name.into(), codec: *codec, shape: shape.clone(), source: source.clone() }))
    }

    /// Seeded random weights in any codec, centred, with an RMS near `1/sqrt(cols)`. Each `Matrix::open` makes just the
    /// rows that it shows, in parallel and at memory speed, and owns them, so that a whole random model is never
    /// resident beside its repacked copy. blr: two paths at 0.55 bits (rank at least 8).
    pub fn random(name: impl Into<String>, codec: Codec, rows: usize, cols: usize, seed: u64) -> Result<Self> {
        if codec == Codec::Blr {
            let (r, c) = (rows as f64, cols as f64);
            let rank = (0.55 * r * c / 2.0 - 16.0 * (r + c)) / (r + c + 16.0);
            return Self::random_blr(name, rows, cols, 2, (rank as usize / 8 * 8).max(8), seed);
        }
        let random = Random { codec, cols, seed, blr: None };
        Self::checked(name.into(), codec, vec![rows, cols], |_, _| Ok(Source::Random(random)))
    }

    /// Like [`Tensor::random`], for blr with one or two `paths` and a `rank` that is a multiple of 8.
    pub fn random_blr(
        name: impl Into<String>,
        rows: usize,
        cols: usize,
        paths: usize,
        rank: usize,
        seed: u64,
    ) -> Result<Self> {
        Self::checked(name.into(), Codec::Blr, vec![rows, cols], |_, _| {
            Ok(Source::Random(Random { codec: Codec::Blr, cols, seed, blr: Some(Blr::new(paths, rank, rows, cols)?) }))
        })
    }

    fn checked(
        name: String,
        codec: Codec,
        shape: Vec<usize>,
        source: impl FnOnce(usize, usize) -> Result<Source>,
    ) -> Result<Self> {
        let source = codec.payload_len(&shape).and(sides(&shape)).and_then(|(rows, cols)| source(rows, cols));
        let source = source.map_err(|error| crate::in_tensor(error, &name))?;
        Ok(Tensor(Arc::new(Inner { name, codec, shape, source })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn codec(&self) -> Codec {
        self.0.codec
    }

    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn payload_len(&self) -> usize {
        match &self.0.source {
            Source::Stored(storage) => storage.bytes().len(),
            Source::Random(random) => random.payload_len(&Rows::all(self.sides().0)),
            Source::View(..) => 4 * self.shape().iter().product::<usize>(),
        }
    }

    /// Checks the hash; the error names the tensor.
    pub fn verify(&self) -> Result<()> {
        match &self.0.source {
            Source::Stored(storage) => storage.verify().map_err(|why| crate::in_tensor(Error::new(why), self.name())),
            Source::Random(_) | Source::View(..) => Ok(()),
        }
    }

    /// Verifies, then copies the payload.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.open(Rows::all(self.sides().0))?.payload.bytes().to_vec())
    }

    /// Verifies, then decodes everything: for norms, biases and tests.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let (rows, cols) = self.sides();
        self.require(rows * cols <= MAX_DECODED, || format!("more than {MAX_DECODED} values to expand to floats"))?;
        let open = self.open(Rows::all(rows))?;
        let mut values = vec![0.0; rows * cols];
        values.chunks_mut(cols.max(1)).enumerate().for_each(|(row, out)| open.decode_row(row, out));
        Ok(values)
    }

    /// A view with the last dimension as columns and all others flattened into rows.
    pub fn matrix(&self) -> Result<Matrix> {
        self.require(!self.shape().contains(&0), || format!("the shape {:?} is empty", self.shape()))?;
        Ok(Matrix::of(self.clone()))
    }

    pub(crate) fn is(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn sides(&self) -> (usize, usize) {
        sides(self.shape()).expect("checked when the tensor was made")
    }

    pub(crate) fn require(&self, condition: bool, problem: impl FnOnce() -> String) -> Result<()> {
        if condition { Ok(()) } else { Err(crate::in_tensor(Error::new(problem()), self.name())) }
    }

    /// Verifies or generates the payload, and shows these rows of it.
    pub(crate) fn open(&self, shown: Rows) -> Result<OpenMatrix> {
        self.verify()?;
        let (codec, (rows, cols)) = (self.codec(), self.sides());
        let open = || {
            let (storage, rows, shown): (Arc<dyn Storage>, _, _) = match &self.0.source {
                Source::Stored(storage) => (storage.clone(), rows, shown),
                // Straddling rows share scales, and a blr rank may not exceed the rows: none can be left out.
                Source::Random(random) if straddles(codec, cols) || codec == Codec::Blr => {
                    (Arc::new(random.generate(&Rows::all(rows))), rows, shown)
                }
                Source::Random(random) => (Arc::new(random.generate(&shown)), shown.len(), Rows::all(shown.len())),
                Source::View(matrix, columns) => {
                    let bytes = expand(&matrix.select_rows(shown.iter())?.open()?, columns.as_deref());
                    (Arc::new(bytes), shown.len(), Rows::all(shown.len()))
                }
            };
            let payload = Payload::new(codec, rows, cols, storage)?;
            ensure!(codec != Codec::Mxfp4 || !payload.after(1).contains(&255), "a scale is NaN; the file is damaged");
            Ok(OpenMatrix { payload, rows: shown })
        };
        open().map_err(|error: Error| crate::in_tensor(error, self.name()))
    }
}

/// The matrix in f32, with its columns in this order.
fn expand(matrix: &OpenMatrix, columns: Option<&[usize]>) -> Vec<u8> {
    let (mut bytes, mut values) = (Vec::with_capacity(4 * matrix.rows() * matrix.cols()), vec![0.0; matrix.cols()]);
    for row in 0..matrix.rows() {
        matrix.decode_row(row, &mut values);
        bytes.extend(
            (0..columns.map_or(values.len(), <[usize]>::len))
                .flat_map(|i| values[columns.map_or(i, |order| order[i])].to_le_bytes()),
        );
    }
    bytes
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?}", self.name(), self.codec(), self.shape())
    }
}
