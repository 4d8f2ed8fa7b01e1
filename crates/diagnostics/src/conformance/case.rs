//! A conformance case, and the ways to check a back end on it.

use super::random_plan::RandomPlan;
use super::script::{FEW_ROWS, MEDIUM, Output, SEQUENCES, SHORT, Script, Scripts};
use super::skills::Skills;
use lowbeam_codec::Codec;
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Error, Executor, MatmulPrecision, Plan, Result, Value, ensure};

/// The executor's slot for the skill of each sequence. They are far apart and out of order, to catch wrong indexing.
const SKILL_SLOTS: [u32; SEQUENCES] = [7, 200, 1];

/// A small plan, and the error that a back end may have in it.
pub struct Case {
    /// Its first word is its kind.
    pub name: String,
    /// The RMS error allowed in each row, as a share of the reference's RMS in that row or, if greater, in all rows.
    pub tolerance: f32,
    /// Whether the tolerance is for all rows together. A whole model magnifies the rounding of a few.
    pub pooled: bool,
    pub(super) scripts: &'static Scripts,
    /// Makes the skill of each sequence from the case's plan.
    pub(super) skills: fn(&Plan) -> Result<Skills>,
    /// Plans are built only when they are wanted, since making their weights takes time.
    pub(super) build_plan: Box<dyn Fn() -> Result<Plan> + Send + Sync>,
}

/// A back end ran a check to its end, and its results were wrong. Unlike a back end's own errors, that cannot be blamed
/// on the state of the machine.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongResult(pub String);

impl From<WrongResult> for Error {
    fn from(wrong: WrongResult) -> Self {
        Self::new(wrong.0)
    }
}

/// The worst error of a back end that has run, unless that is too great.
pub type Comparison = Result<f32, WrongResult>;

/// A case's plan on one back end, with its skills loaded.
struct Compiled<'a> {
    plan: &'a Plan,
    executor: Box<dyn Executor>,
    /// The slot of each sequence's skill, where 0 is the base model.
    skill_slots: [u32; SEQUENCES],
}

impl Compiled<'_> {
    fn run(&mut self, script: &Script) -> Result<Vec<Output>> {
        script.run(self.plan, self.executor.as_mut(), self.skill_slots)
    }

    /// The bits of all results, one output after another.
    fn bits(&mut self, script: &Script) -> Result<Vec<u32>> {
        let outputs = self.run(script)?;
        Ok(outputs.iter().flat_map(|output| &output.numbers).map(|number| number.to_bits()).collect())
    }
}

/// Checks all the cases, and names each that fails.
pub fn check_each(cases: &[Case], check: impl Fn(&Case) -> Result<()>) -> Result<()> {
    let mut failures = Vec::new();
    for case in cases {
        if let Err(error) = check(case) {
            failures.push(format!("{}: {error}", case.name));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Case {
    /// A case of short sequences with no skills, whose tolerance is for each row.
    pub(super) fn new(
        name: impl Into<String>,
        tolerance: f32,
        build_plan: impl Fn() -> Result<Plan> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            tolerance,
            pooled: false,
            scripts: &SHORT,
            skills: |_| Ok(Skills::default()),
            build_plan: Box::new(build_plan),
        }
    }

    /// A case whose plan ends in the value that `add_ops` returns.
    pub(super) fn of_ops(
        name: impl Into<String>,
        tolerance: f32,
        add_ops: impl Fn(&mut RandomPlan) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, tolerance, move || RandomPlan::build(&add_ops))
    }

    /// The same case under another name, with a change to its plan.
    pub(super) fn variant(self, name: impl Into<String>, change: fn(Plan) -> Plan) -> Self {
        let build_plan = self.build_plan;
        Self { name: name.into(), build_plan: Box::new(move || build_plan().map(change)), ..self }
    }

    /// The same case on the shortest sequences whose attention a GPU splits.
    pub(crate) fn with_medium_sequences(self) -> Self {
        Self { scripts: &MEDIUM, ..self }
    }

    /// The same case on sequences so short that [`check_briefly`](Self::check_briefly) needs no kernel of prefill.
    pub fn with_few_rows(self) -> Self {
        Self { scripts: &FEW_ROWS, ..self }
    }

    pub fn plan(&self) -> Result<Plan> {
        (self.build_plan)()
    }

    /// Compares a back end with the reference under every script, and returns its worst error.
    pub fn check(&self, backend: &dyn Backend) -> Result<f32> {
        Ok(self.compare(backend)??)
    }

    /// Does as [`check`](Self::check), but keeps a wrong result apart from a failure to run.
    pub fn compare(&self, backend: &dyn Backend) -> Result<Comparison> {
        self.compare_scripts(backend, &self.scripts.all())
    }

    /// Does as [`compare`](Self::compare) with the fewest sizes of step, for each of which a GPU compiles kernels: one
    /// prefill, one row, and a few rows.
    pub fn compare_decoding(&self, backend: &dyn Backend) -> Result<Comparison> {
        self.compare_scripts(backend, &[&self.scripts.decoding])
    }

    /// Does as [`check`](Self::check) in a third of the time, with only the ragged steps. Some of those decode.
    pub fn check_briefly(&self, backend: &dyn Backend) -> Result<f32> {
        Ok(self.compare_scripts(backend, &[&self.scripts.ragged])??)
    }

    /// Checks that two back ends give the same bits in the ragged steps.
    pub fn check_same_bits(&self, [first, second]: [&dyn Backend; 2]) -> Result<()> {
        let plan = self.plan()?;
        let first_bits = self.compile(first, &plan)?.bits(&self.scripts.ragged)?;
        let second_bits = self.compile(second, &plan)?.bits(&self.scripts.ragged)?;
        ensure!(first_bits == second_bits, "{}: {} has other bits", self.name, first.describe());
        Ok(())
    }

    /// Checks that each row has the same bits however the steps are cut, and on each of the back ends.
    pub fn check_invariance(&self, backends: &[&dyn Backend]) -> Result<()> {
        let plan = self.plan()?;
        let mut first_bits = None;
        for &backend in backends {
            let mut compiled = self.compile(backend, &plan)?;
            for script in self.scripts.all() {
                let bits = compiled.bits(script)?;
                let is_same = *first_bits.get_or_insert_with(|| bits.clone()) == bits;
                ensure!(is_same, "{}, {}: the bits changed on {}", self.name, script.name, backend.describe());
            }
        }
        Ok(())
    }

    fn compile<'a>(&self, backend: &dyn Backend, plan: &'a Plan) -> Result<Compiled<'a>> {
        let mut executor = backend.compile(plan, self.scripts.all_at_once.capacity())?;
        let mut skill_slots = [0; SEQUENCES];
        for (sequence, skill) in (self.skills)(plan)?.iter().enumerate() {
            if let Some(skill) = skill {
                skill_slots[sequence] = SKILL_SLOTS[sequence];
                executor.set_skill(SKILL_SLOTS[sequence], Some(skill))?;
            }
        }
        Ok(Compiled { plan, executor, skill_slots })
    }

    fn compare_scripts(&self, backend: &dyn Backend, scripts: &[&Script]) -> Result<Comparison> {
        let name = &self.name;
        let plan = self.plan()?;
        let expected_outputs = self.compile(&Reference, &plan)?.run(&self.scripts.all_at_once)?;
        for expected in &expected_outputs {
            let size = rms(expected.numbers.iter().copied());
            ensure!(size.is_finite() && size > 0.0, "{name}: the reference gives an RMS of {size}");
        }

        let allowed = self.tolerance.max(rounding_error(&plan, backend.matmul_precision()));
        let mut compiled = self.compile(backend, &plan)?;
        let mut worst = 0.0;
        for script in scripts {
            for (found, expected) in compiled.run(script)?.iter().zip(&expected_outputs) {
                let context = match &expected.name {
                    Some(output) => format!("{name}, {}, output {output}", script.name),
                    None => format!("{name}, {}", script.name),
                };
                let errors = row_errors(found, expected);
                if !errors.iter().all(|error| error.is_finite()) {
                    return Ok(Err(WrongResult(format!("{context}: a result is not finite"))));
                }
                let error = if self.pooled { rms(errors.into_iter()) } else { errors.into_iter().fold(0.0, f32::max) };
                if error > allowed {
                    return Ok(Err(WrongResult(format!("{context}: an error of {error:.1e} exceeds {allowed:.1e}"))));
                }
                worst = error.max(worst);
            }
        }
        Ok(Ok(worst))
    }
}

/// The error that rounding a plan's weights to a number format may cause. It is 0 if the plan has no such weights.
fn rounding_error(plan: &Plan, precision: MatmulPrecision) -> f32 {
    let has_matmul = plan.nodes().iter().any(|node| node.op.is_matmul());
    let has_encoded_table = plan.weights().iter().any(|matrix| matrix.codec() != Codec::F32);
    if !has_matmul && !has_encoded_table {
        return 0.0;
    }
    match precision {
        MatmulPrecision::Exact => 0.0,
        MatmulPrecision::F16 => 1e-3,
        MatmulPrecision::F16WithResult => 2e-3,
        // Each of the two factors is off by up to 2⁻⁸.
        MatmulPrecision::Bf16 => 2.0 / 256.0,
        // A weight is off by up to half of a 127th of its row's largest.
        MatmulPrecision::Int8 => 3e-2,
    }
}

/// The RMS error of each row, as a share of the expected RMS of that row or, if greater, of all rows.
fn row_errors(found: &Output, expected: &Output) -> Vec<f32> {
    let overall_size = rms(expected.numbers.iter().copied());
    let row_error = |(found_row, expected_row): (&[f32], &[f32])| {
        let error = rms(found_row.iter().zip(expected_row).map(|(found, expected)| found - expected));
        error / overall_size.max(rms(expected_row.iter().copied()))
    };
    found.rows().zip(expected.rows()).map(row_error).collect()
}

/// The root mean square.
fn rms(numbers: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = numbers.len() as f64;
    (numbers.map(|number| f64::from(number).powi(2)).sum::<f64>() / count).sqrt() as f32
}
