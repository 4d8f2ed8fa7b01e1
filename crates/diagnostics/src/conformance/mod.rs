//! One list of cases that every back end must pass against the reference. Internal to lowbeam.
//!
//! A case is a small plan. It runs as three sequences, cut into steps in several ways, over shuffled pages that an
//! earlier sequence has used. Some steps verify wrong guesses, and a plan's draft head follows each step.

mod cases;
mod draft;
mod script;
mod skills;
mod steps;

pub use cases::cases;
pub use steps::check_steps;

use lowbeam_plan::reference::Reference;
use lowbeam_plan::{Backend, Executor, MatmulPrecision, Plan, Result, ensure};
use script::{SHORT, Script, Scripts};
use skills::Skills;

pub struct Case {
    pub name: String,
    /// The RMS error allowed in each row, as a share of the reference's RMS in that row or, if greater, in all.
    pub tolerance: f32,
    /// Whether the tolerance is for all rows together. A whole model magnifies the rounding of a few.
    pub pooled: bool,
    scripts: &'static Scripts,
    plan: Box<dyn Fn() -> Result<Plan> + Send + Sync>,
    skills: fn(&Plan) -> Result<Skills>,
}

/// Checks all the cases, and names each that fails.
pub fn check_each(cases: &[Case], check: impl Fn(&Case) -> Result<()>) -> Result<()> {
    let failures: Vec<_> =
        cases.iter().filter_map(|case| Some(format!("{}: {}", case.name, check(case).err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Case {
    fn new(name: String, tolerance: f32, plan: impl Fn() -> Result<Plan> + Send + Sync + 'static) -> Self {
        let skills = |_: &Plan| Ok(Skills::default());
        Self { name, tolerance, pooled: false, scripts: &SHORT, plan: Box::new(plan), skills }
    }

    /// The executor, and the slot of each sequence's skill.
    fn compile(&self, backend: &dyn Backend, plan: &Plan) -> Result<(Box<dyn Executor>, [u32; 3])> {
        let (mut executor, mut slots) = (backend.compile(plan, self.scripts[0].capacity())?, [7, 200, 1]);
        for (slot, skill) in slots.iter_mut().zip((self.skills)(plan)?) {
            match skill {
                Some(skill) => executor.set_skill(*slot, Some(&skill))?,
                None => *slot = 0,
            }
        }
        Ok((executor, slots))
    }

    pub fn plan(&self) -> Result<Plan> {
        (self.plan)()
    }

    /// The error allowed where weights are rounded to a number format. A case without such weights allows no more.
    fn tolerance_for(&self, plan: &Plan, precision: MatmulPrecision) -> f32 {
        let has_matmul = plan.nodes().iter().any(|node| node.op.is_matmul());
        let has_encoded_table = plan.weights().iter().any(|matrix| matrix.codec() != lowbeam_codec::Codec::F32);
        let rounding = match precision {
            _ if !has_matmul && !has_encoded_table => 0.0,
            MatmulPrecision::Exact => 0.0,
            MatmulPrecision::F16 => 1e-3,
            MatmulPrecision::F16WithResult => 2e-3,
            // Each of the two factors is off by up to 2⁻⁸.
            MatmulPrecision::Bf16 => 2.0 / 256.0,
            // A weight is off by up to half of a 127th of its row's largest.
            MatmulPrecision::Int8 => 3e-2,
        };
        self.tolerance.max(rounding)
    }

    /// Compares a back end with the reference, and returns its error.
    pub fn check(&self, backend: &dyn Backend) -> Result<f32> {
        self.check_scripts(backend, self.scripts)
    }

    /// The same in a third of the time, with only the ragged steps, which include some of decoding.
    pub fn check_briefly(&self, backend: &dyn Backend) -> Result<f32> {
        self.check_scripts(backend, &self.scripts[1..2])
    }

    fn check_scripts(&self, backend: &dyn Backend, scripts: &[Script]) -> Result<f32> {
        let plan = self.plan()?;
        let (mut reference, skills) = self.compile(&Reference, &plan)?;
        let expected = self.scripts[0].run(&plan, reference.as_mut(), skills)?;
        let rms = |values: &mut dyn ExactSizeIterator<Item = f32>| {
            let count = values.len() as f64;
            (values.map(|x| f64::from(x).powi(2)).sum::<f64>() / count).sqrt() as f32
        };
        let size = rms(&mut expected.iter().copied());
        ensure!(size.is_finite() && size > 0.0, "{}: the reference gives an RMS of {size}", self.name);
        let (mut executor, mut worst) = (self.compile(backend, &plan)?.0, 0.0);
        for script in scripts {
            let found = script.run(&plan, executor.as_mut(), skills)?;
            let rows = found.chunks(plan.output_width()).zip(expected.chunks(plan.output_width()));
            let errors: Vec<f32> = rows
                .map(|(a, b)| rms(&mut a.iter().zip(b).map(|(a, b)| a - b)) / size.max(rms(&mut b.iter().copied())))
                .collect();
            ensure!(
                errors.iter().all(|error| error.is_finite()),
                "{}, {}: a result is not finite",
                self.name,
                script.name
            );
            let error =
                if self.pooled { rms(&mut errors.iter().copied()) } else { errors.iter().copied().fold(0.0, f32::max) };
            let allowed = self.tolerance_for(&plan, backend.matmul_precision());
            ensure!(error <= allowed, "{}, {}: an error of {error:.1e} exceeds {allowed:.1e}", self.name, script.name);
            worst = error.max(worst);
        }
        Ok(worst)
    }

    /// Checks that two back ends give the same bits in the ragged steps.
    pub fn check_same_bits(&self, backends: [&dyn Backend; 2]) -> Result<()> {
        let plan = self.plan()?;
        let [first, second] = backends.map(|backend| -> Result<Vec<u32>> {
            let (mut executor, skills) = self.compile(backend, &plan)?;
            Ok(self.scripts[1].run(&plan, executor.as_mut(), skills)?.into_iter().map(f32::to_bits).collect())
        });
        ensure!(first? == second?, "{}: {} has other bits", self.name, backends[0].describe());
        Ok(())
    }

    /// Checks that each row has the same bits however the steps are cut, and on each of the back ends.
    pub fn check_invariance(&self, backends: &[&dyn Backend]) -> Result<()> {
        let (plan, mut first) = (self.plan()?, None);
        for backend in backends {
            let (mut executor, skills) = self.compile(*backend, &plan)?;
            for script in self.scripts {
                let bits: Vec<u32> =
                    script.run(&plan, executor.as_mut(), skills)?.into_iter().map(f32::to_bits).collect();
                let same = *first.get_or_insert_with(|| bits.clone()) == bits;
                ensure!(same, "{}, {}: the bits changed on {}", self.name, script.name, backend.describe());
            }
        }
        Ok(())
    }
}
