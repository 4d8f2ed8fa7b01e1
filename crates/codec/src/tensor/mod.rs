//! A named payload with its codec and shape.

mod matrix;
mod repacked;

pub use matrix::Matrix;

use crate::{
    BlrPath, Codec, Error, InputTransform, OpenMatrix, Result, Storage, Trellis, codec::Sides, ensure, in_tensor,
    layout::blr::BlrLayout, payload::Payload, random::RandomPayload, repack::Repacker, row_map::RowMap,
};
use std::{fmt, sync::Arc};

/// The most values that [`Tensor::to_f32`] expands (1 GiB). A small blr payload can claim a vast shape.
const MAX_DECODED: usize = 1 << 28;

/// A named, validated payload. Cloning is cheap.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    name: String,
    codec: Codec,
    shape: Vec<usize>,
    source: Source,
    transform: Option<InputTransform>,
}

/// Where a tensor's payload comes from when it is opened.
#[derive(Clone)]
enum Source {
    Stored(Arc<dyn Storage>),
    Random(RandomPayload),
    Repacked(Arc<Repacker>),
    /// The decoded weights of a matrix, perhaps with its columns in another order.
    View {
        matrix: Matrix,
        columns: Option<Arc<[usize]>>,
    },
}

impl Tensor {
    /// Checks the length and every inner table, so that no later call can go out of bounds.
    pub fn new(name: impl Into<String>, codec: Codec, shape: Vec<usize>, storage: Arc<dyn Storage>) -> Result<Self> {
        Self::with_source(name.into(), codec, shape, |Sides { rows, cols }| {
            let payload = Payload::new(codec, rows, cols, storage.clone())?;
            // Checking the tables of a variable-length codec has brought some of its pages into memory.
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

    /// The sum of one path, or of two with the same sizes.
    pub fn from_blr(name: impl Into<String>, paths: &[BlrPath]) -> Result<Self> {
        // With no path, these are 0 and the layout is refused.
        let rows = paths.first().map_or(0, |path| path.h.len());
        let rank = paths.first().map_or(0, |path| path.l.len());
        let cols = paths.first().map_or(0, |path| path.g.len());
        let mut bytes = BlrLayout::new(paths.len(), rank, rows, cols)?.header(rows, cols);
        for path in paths {
            path.append_to(&mut bytes);
        }
        Self::new(name, Codec::Blr, vec![rows, cols], Arc::new(bytes))
    }

    /// A matrix as a tensor of its own, in f32, which each `open` decodes anew. Its column `i` is the matrix's column
    /// `columns[i]`.
    pub fn view(name: impl Into<String>, matrix: Matrix, columns: Option<Arc<[usize]>>) -> Result<Self> {
        let source_cols = matrix.cols();
        let cols = columns.as_ref().map_or(source_cols, |columns| columns.len());
        Self::with_source(name.into(), Codec::F32, vec![matrix.rows(), cols], |_| {
            let fits = columns.as_ref().is_none_or(|columns| columns.iter().all(|&col| col < source_cols));
            ensure!(fits, "the order of its columns does not fit {source_cols} of them");
            Ok(Source::View { matrix, columns })
        })
    }

    /// Seeded random weights in any codec, centred, with an RMS near `1/sqrt(cols)`. blr gets two paths at 0.55 bits a
    /// weight, with a rank of at least 8.
    ///
    /// Each [`Matrix::open`] generates just the rows that it shows, in parallel and at memory speed, and owns them. So
    /// a whole random model is never resident beside its repacked copy.
    pub fn random(name: impl Into<String>, codec: Codec, rows: usize, cols: usize, seed: u64) -> Result<Self> {
        if codec == Codec::Blr {
            // Each of the two paths has `rank · (rows + cols)` signs, and an f16 for each row, column and rank.
            let path_bits = 0.55 * rows as f64 * cols as f64 / 2.0;
            let sides = rows as f64 + cols as f64;
            let rank = (path_bits - 16.0 * sides) / (sides + 16.0);
            return Self::random_blr(name, rows, cols, 2, (rank as usize / 8 * 8).max(8), seed);
        }
        let random = RandomPayload { codec, cols, seed, blr: None };
        Self::with_source(name.into(), codec, vec![rows, cols], |_| Ok(Source::Random(random)))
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
        Self::with_source(name.into(), Codec::Blr, vec![rows, cols], |_| {
            let layout = BlrLayout::new(paths, rank, rows, cols)?;
            Ok(Source::Random(RandomPayload { codec: Codec::Blr, cols, seed, blr: Some(layout) }))
        })
    }

    /// Checks that the codec can hold the shape, and only then makes the source. Any error names the tensor.
    fn with_source(
        name: String,
        codec: Codec,
        shape: Vec<usize>,
        make_source: impl FnOnce(Sides) -> Result<Source>,
    ) -> Result<Self> {
        let named = |error| in_tensor(error, &name);
        codec.payload_len(&shape).map_err(named)?;
        let sides = Sides::of_shape(&shape).map_err(named)?;
        let source = make_source(sides).map_err(named)?;
        let is_rotated = matches!(codec, Codec::Trellis(_));
        let transform = is_rotated.then(|| Trellis::rotation(sides.cols)).transpose().map_err(named)?;
        Ok(Tensor(Arc::new(Inner { name, codec, shape, source, transform })))
    }

    /// Verifies it, and copies it out of its file, which may then change.
    pub fn owned(&self) -> Result<Self> {
        let bytes = self.to_bytes()?;
        Ok(self.changed(|inner| inner.source = Source::Stored(Arc::new(bytes))))
    }

    /// The same payload under another name.
    pub fn renamed(&self, name: impl Into<String>) -> Self {
        self.changed(|inner| inner.name = name.into())
    }

    /// The tensor whose weights are this one's times a transform. Its payload stays as it is.
    pub fn with_input_transform(&self, transform: InputTransform) -> Result<Self> {
        let cols = self.sides().cols;
        ensure!(transform.width() == cols, self.error(format!("its {cols} columns do not fit their transform")));
        ensure!(self.input_transform().is_none(), self.error("its inputs would be transformed twice"));
        Ok(self.changed(|inner| inner.transform = Some(transform)))
    }

    /// Reads a stored q2tp tensor as [`Codec::Q2tpAffine`].
    pub fn with_affine_levels(&self) -> Result<Self> {
        let is_q2tp = self.codec() == Codec::Q2tp && matches!(self.0.source, Source::Stored(_));
        ensure!(is_q2tp, self.error(format!("it is {}, and only q2tp can have affine levels", self.codec())));
        Ok(self.changed(|inner| inner.codec = Codec::Q2tpAffine))
    }

    fn changed(&self, change: impl FnOnce(&mut Inner)) -> Self {
        let mut inner = Inner::clone(&self.0);
        change(&mut inner);
        Tensor(Arc::new(inner))
    }

    /// What its inputs must go through before the stored weights multiply them. Decoding takes it into account.
    pub fn input_transform(&self) -> Option<&InputTransform> {
        self.0.transform.as_ref()
    }

    /// Whether its codec and its payload alone give its weights. That holds for trellis, whose codec implies its
    /// transform, and for no other tensor that has one.
    pub fn is_self_contained(&self) -> bool {
        self.input_transform().is_none() || matches!(self.codec(), Codec::Trellis(_))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn codec(&self) -> Codec {
        self.0.codec
    }

    /// The dimensions, with the outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The bytes that [`to_bytes`](Self::to_bytes) gives.
    pub fn payload_len(&self) -> usize {
        let Sides { rows, cols } = self.sides();
        match &self.0.source {
            Source::Stored(storage) => storage.bytes().len(),
            Source::Random(random) => random.payload_len(&RowMap::all(rows)),
            Source::Repacked(repacker) => repacker.payload_len(rows),
            Source::View { .. } => size_of::<f32>() * rows * cols,
        }
    }

    /// Checks the payload against its hash, if it has one. The error names the tensor.
    pub fn verify(&self) -> Result<()> {
        match &self.0.source {
            Source::Stored(storage) => storage.verify().map_err(|cause| self.error(cause)),
            Source::Random(_) | Source::Repacked(_) | Source::View { .. } => Ok(()),
        }
    }

    /// Verifies the payload, and then copies it.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.open(RowMap::all(self.sides().rows))?.payload.bytes().to_vec())
    }

    /// Verifies the payload, and then decodes all of it. This is for norm weights, biases and tests.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let Sides { rows, cols } = self.sides();
        ensure!(rows * cols <= MAX_DECODED, self.error(format!("more than {MAX_DECODED} values to expand to floats")));
        let matrix = self.open(RowMap::all(rows))?;
        let mut values = vec![0.0; rows * cols];
        for (row, out) in values.chunks_mut(cols.max(1)).enumerate() {
            matrix.decode_row(row, out);
        }
        Ok(values)
    }

    /// A view with the last dimension as its columns, and all others flattened into its rows.
    pub fn matrix(&self) -> Result<Matrix> {
        ensure!(!self.shape().contains(&0), self.error(format!("the shape {:?} is empty", self.shape())));
        Ok(Matrix::whole(self.clone()))
    }

    /// Whether the two are clones of one tensor.
    fn is(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn sides(&self) -> Sides {
        Sides::of_shape(self.shape()).expect("checked when the tensor was made")
    }

    /// An error that names this tensor.
    fn error(&self, cause: impl Into<String>) -> Error {
        in_tensor(Error::new(cause), self.name())
    }

    /// Verifies or generates the payload, and shows these rows of it.
    fn open(&self, shown: RowMap) -> Result<OpenMatrix> {
        self.verify()?;
        let mut matrix = self.load_rows(shown).map_err(|error| in_tensor(error, self.name()))?;
        matrix.transform = self.0.transform.clone();
        if let Some(part) = matrix.rows.iter().find_map(|row| matrix.payload.part_with_nan(row)) {
            return Err(self.error(format!("a {part} is NaN; the file is damaged")));
        }
        Ok(matrix)
    }

    fn load_rows(&self, shown: RowMap) -> Result<OpenMatrix> {
        let codec = self.codec();
        let Sides { rows, cols } = self.sides();
        let from_whole_payload =
            |storage: Arc<dyn Storage>| Ok(OpenMatrix::new(Payload::new(codec, rows, cols, storage)?, shown.clone()));
        let from_shown_rows = |bytes: Vec<u8>| {
            let payload = Payload::new(codec, shown.len(), cols, Arc::new(bytes))?;
            Ok(OpenMatrix::new(payload, RowMap::all(shown.len())))
        };
        match &self.0.source {
            Source::Stored(storage) => from_whole_payload(storage.clone()),
            // No row can be left out where rows share blocks, or in blr, whose rank may not exceed its rows.
            Source::Random(random) if codec.straddles_rows(cols) || codec == Codec::Blr => {
                from_whole_payload(Arc::new(random.generate(&RowMap::all(rows))))
            }
            Source::Random(random) => from_shown_rows(random.generate(&shown)),
            Source::Repacked(repacker) => from_shown_rows(repacker.repack(&shown)?),
            Source::View { matrix, columns } => {
                from_shown_rows(to_f32_bytes(&matrix.select_rows(shown.iter())?.open()?, columns.as_deref()))
            }
        }
    }
}

/// The payload of a matrix in f32, with these of its columns or with all.
fn to_f32_bytes(matrix: &OpenMatrix, columns: Option<&[usize]>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of::<f32>() * matrix.rows() * matrix.cols());
    let mut weights = vec![0.0; matrix.cols()];
    for row in 0..matrix.rows() {
        matrix.decode_row(row, &mut weights);
        match columns {
            Some(columns) => bytes.extend(columns.iter().flat_map(|&col| weights[col].to_le_bytes())),
            None => bytes.extend(weights.iter().flat_map(|weight| weight.to_le_bytes())),
        }
    }
    bytes
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?}", self.name(), self.codec(), self.shape())
    }
}
