//! Cuts each step at the offloaded layers, and brings their experts to the GPU or has the CPU compute them.

use crate::cache::{Admission, ExpertCache};
use crate::host::{Choice, HostExperts, Network};
use crate::sharing::Sharing;
use crate::store::PackedExperts;
use lowbeam_cpu::Cpu;
use lowbeam_gpu::{DeviceCopy, OffloadedLayer, SlotExecutor, SlotPool, weight_bytes};
use lowbeam_plan::{
    CacheKind, CacheMemory, Executor, ExpertTraffic, Interval, Remedy, Result, Shape, Skill, Step, Ticket, Value,
    ensure, fuse, stage::Stage,
};
use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;
use std::time::Instant;

/// The link is timed so many times, on so many experts each.
const LINK_TRIALS: usize = 3;
const LINK_TRIAL_EXPERTS: usize = 4;

pub struct Policy {
    /// Whether experts stay in their slots from one step to the next.
    pub has_cache: bool,
    pub has_dma: bool,
    /// Whether the link and the CPU count as equally fast, whatever they are.
    pub shares_evenly: bool,
    /// A step with so many rows for each expert streams whole layers.
    pub streamed_rows_per_expert: usize,
}

struct Layer {
    slots: OffloadedLayer,
    packed: PackedExperts,
    route_shape: Shape,
    /// What the CPU computes for an expert, if it can.
    network: Option<Network>,
    /// Whether the GPU's table lacks some expert that has been given a slot.
    is_table_stale: bool,
}

impl Layer {
    /// A row of the route has the experts, and then their weights.
    fn top_k(&self) -> usize {
        self.route_shape.width / 2
    }

    fn token_count(&self, step: &Step) -> usize {
        self.route_shape.row_count(step.tokens.len(), step.outputs.len())
    }

    fn expert_count(&self) -> usize {
        self.slots.experts.expert_count()
    }
}

pub struct OffloadExecutor {
    gpu: Box<dyn SlotExecutor>,
    /// It is absent if the GPU must compute everything.
    cpu: Option<HostExperts>,
    policy: Policy,
    stages: Vec<Stage>,
    layers: Vec<Layer>,
    pools: Vec<SlotPool>,
    cache: ExpertCache,
    sharing: Sharing,
    /// The slots of the skills that change what an expert computes, of which the CPU knows nothing.
    skills_of_experts: HashSet<u32>,
    traffic: ExpertTraffic,
    /// The step that is running, as the GPU gets its parts.
    part: Step,
    /// The router's choices and the experts' input, for the layer that is running.
    route: Vec<f32>,
    input: Vec<f32>,
}

impl OffloadExecutor {
    pub fn new(mut gpu: Box<dyn SlotExecutor>, cpu: Option<Cpu>, policy: Policy) -> Result<Self> {
        let plan = gpu.model().plan.clone();
        let slots = gpu.model().expert_slots.clone();
        let stages = fuse(&plan);
        let mut layers = Vec::new();
        for slots in slots.layers {
            let packed = PackedExperts::new(&plan, &slots)?;
            gpu.pin(packed.memory.clone())?;
            let network = Network::of(&plan, &stages, &slots.experts, &slots.matrices);
            let route_shape = plan.shape(slots.experts.route);
            layers.push(Layer { slots, packed, route_shape, network, is_table_stale: true });
        }
        let layer_sizes = layers.iter().map(|layer| (layer.slots.pool, layer.expert_count()));
        let mut executor = Self {
            gpu,
            cpu: cpu.map(HostExperts::new).transpose()?,
            cache: ExpertCache::new(layer_sizes, slots.pools.iter().map(|pool| pool.addresses.len())),
            policy,
            stages,
            layers,
            pools: slots.pools,
            sharing: Sharing::even(),
            skills_of_experts: HashSet::new(),
            traffic: ExpertTraffic::default(),
            part: Step::default(),
            route: Vec::new(),
            input: Vec::new(),
        };
        if !executor.policy.shares_evenly {
            executor.sharing = Sharing::new(executor.time_link()?, executor.policy.has_dma);
        }
        if executor.policy.has_cache {
            executor.preload()?;
        }
        Ok(executor)
    }

    /// The bytes a second at which experts reach the GPU. It overwrites slots, so the cache must be empty.
    fn time_link(&mut self) -> Result<f64> {
        let layer = &self.layers[0];
        let count = LINK_TRIAL_EXPERTS.min(layer.expert_count());
        let mut least_seconds = f64::INFINITY;
        for trial in 0..LINK_TRIALS {
            self.gpu.synchronize()?;
            let start = Instant::now();
            for (slot, &address) in self.pools[layer.slots.pool].addresses[..count].iter().enumerate() {
                self.gpu.upload(address, layer.packed.expert((trial * count + slot) % layer.expert_count()))?;
            }
            self.gpu.synchronize()?;
            least_seconds = start.elapsed().as_secs_f64().min(least_seconds);
        }
        Ok((count * layer.slots.expert_bytes()) as f64 / least_seconds)
    }

    /// Fills the cache with the same share of each layer's experts.
    fn preload(&mut self) -> Result<()> {
        for index in 0..self.layers.len() {
            let pool = self.layers[index].slots.pool;
            let sharers = self.layers.iter().filter(|layer| layer.slots.pool == pool).count();
            let count = self.pools[pool].addresses.len().div_ceil(sharers).min(self.layers[index].expert_count());
            let slots = self.cache.preload(index, count);
            self.upload_beside(index, 0..count, &slots)?;
        }
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<Ticket> {
        let stages = step.stages();
        let runs = |layer: &Layer| stages.contains(&layer.slots.experts.stages.start) && layer.token_count(step) > 0;
        let layers: Vec<usize> = (0..self.layers.len()).filter(|&index| runs(&self.layers[index])).collect();
        self.part.clone_from(step);
        self.part.samples.clear();

        let mut next_stage = stages.start;
        let mut has_arrived = false;
        for (position, &index) in layers.iter().enumerate() {
            let own_stages = self.layers[index].slots.experts.stages.clone();
            ensure!(own_stages.end <= stages.end, "a step ends among a layer's offloaded experts");
            if self.is_streamed(index, step) {
                if !has_arrived {
                    self.gpu.synchronize()?;
                    self.stream(index, false)?;
                }
                self.upload_table(index)?;
                self.submit_part(next_stage..own_stages.end)?;
                let next = layers.get(position + 1).copied();
                let next = next.filter(|&next| self.is_streamed(next, step) && self.cache.holds_both(next, index));
                has_arrived = next.is_some();
                next.map_or(Ok(()), |next| self.stream(next, true))?;
            } else {
                self.submit_part(next_stage..own_stages.start)?;
                self.run_chosen_experts(index, step)?;
            }
            next_stage = own_stages.end;
        }
        self.part.samples.clone_from(&step.samples);
        self.submit_part(next_stage..stages.end)
    }

    fn submit_part(&mut self, stages: Range<usize>) -> Result<Ticket> {
        self.part.part = Some(stages);
        let ticket = self.gpu.submit(&self.part)?;
        // Only the first part copies the states.
        self.part.state_copies.clear();
        Ok(ticket)
    }

    fn is_streamed(&self, index: usize, step: &Step) -> bool {
        let layer = &self.layers[index];
        layer.token_count(step) * layer.top_k() >= self.policy.streamed_rows_per_expert * layer.expert_count()
    }

    /// Begins the visit of a layer, and returns those of the needed experts that are not on the GPU.
    fn visit(&mut self, index: usize, needed: impl Iterator<Item = usize>) -> Vec<usize> {
        if !self.policy.has_cache {
            self.cache.evict(index);
        }
        self.cache.visit(index, needed)
    }

    /// Brings all of a layer's experts to the GPU. No kernel may be running, but for those of the last visit if
    /// `spares_last_visit`. It waits for those too.
    fn stream(&mut self, index: usize, spares_last_visit: bool) -> Result<()> {
        let count = self.layers[index].expert_count();
        let misses = self.visit(index, 0..count);
        self.traffic.hits += (count - misses.len()) as u64;
        self.traffic.fetched += misses.len() as u64;
        let slots = self.cache.insert(index, &misses, spares_last_visit);
        self.upload_beside(index, misses.into_iter(), &slots)
    }

    fn upload_beside(&mut self, index: usize, experts: impl Iterator<Item = usize>, slots: &[usize]) -> Result<()> {
        let layer = &mut self.layers[index];
        layer.is_table_stale |= !slots.is_empty();
        let addresses = slots.iter().map(|&slot| self.pools[layer.slots.pool].addresses[slot]);
        let copies: Vec<DeviceCopy> = addresses.zip(experts.map(|expert| layer.packed.expert(expert))).collect();
        self.gpu.upload_beside(&copies)
    }

    fn upload_table(&mut self, index: usize) -> Result<()> {
        let layer = &mut self.layers[index];
        if layer.is_table_stale {
            let addresses = &self.pools[layer.slots.pool].addresses;
            let handles = layer.slots.handles(|expert| addresses[self.cache.slot_of(index, expert).unwrap_or(0)]);
            self.gpu.upload(layer.slots.table, bytemuck::cast_slice(&handles))?;
            layer.is_table_stale = false;
        }
        Ok(())
    }

    /// Waits for a layer's router, and runs the stages of its experts.
    fn run_chosen_experts(&mut self, index: usize, step: &Step) -> Result<()> {
        let mut choices = self.read_choices(index, step)?;
        let mut rows = vec![0; self.layers[index].expert_count()];
        choices.iter().for_each(|choice| rows[choice.expert] += 1);
        let needed: Vec<usize> = (0..rows.len()).filter(|&expert| rows[expert] > 0).collect();

        // A copy gains most for an expert that has many rows, and else for one that is likely to be needed again.
        let mut misses = self.visit(index, needed.iter().copied());
        misses.sort_by_key(|&expert| Reverse((rows[expert], self.cache.last_use(index, expert))));
        let miss_rows: Vec<usize> = misses.iter().map(|&expert| rows[expert]).collect();
        let expert_bytes = self.layers[index].slots.expert_bytes();
        let fetch_count = match self.cpu_can_help(index, step) {
            true => self.sharing.fetch_count(&miss_rows, expert_bytes, self.policy.has_cache),
            false => misses.len(),
        };
        let (fetched, computed) = misses.split_at(fetch_count);
        self.traffic.hits += (needed.len() - misses.len()) as u64;
        self.traffic.fetched += fetched.len() as u64;
        self.traffic.computed += computed.len() as u64;

        // Reading waits for all that is queued, so it comes before the copies.
        if !computed.is_empty() {
            self.read_input(index, step)?;
        }
        self.fetch(index, fetched)?;
        self.cache.record_use(index, needed.iter().copied(), fetched, self.admission(index, needed.len()));
        self.submit_part(self.layers[index].slots.experts.stages.clone())?;
        if !computed.is_empty() {
            choices.retain(|choice| self.cache.slot_of(index, choice.expert).is_none());
            choices.sort_by_key(|choice| choice.expert);
            let seconds = self.compute_on_cpu(index, &choices)?;
            self.sharing.record_cpu_time(&miss_rows[fetch_count..], expert_bytes, seconds);
        }
        Ok(())
    }

    /// The expert of each row of a layer's routed values.
    fn read_choices(&mut self, index: usize, step: &Step) -> Result<Vec<Choice>> {
        let layer = &self.layers[index];
        let top_k = layer.top_k();
        self.route.resize(layer.token_count(step) * layer.route_shape.width, 0.0);
        self.gpu.read(layer.slots.experts.route, &mut self.route)?;
        let experts = self.route.chunks(layer.route_shape.width).flat_map(|token| &token[..top_k]);
        let choices =
            experts.enumerate().map(|(row, &expert)| Choice { row, token: row / top_k, expert: expert as usize });
        let choices: Vec<Choice> = choices.collect();
        ensure!(choices.iter().all(|choice| choice.expert < layer.expert_count()), "a router chose no known expert");
        Ok(choices)
    }

    fn cpu_can_help(&self, index: usize, step: &Step) -> bool {
        let changes_experts = step.spans.iter().any(|span| self.skills_of_experts.contains(&span.skill));
        self.cpu.is_some() && self.layers[index].network.is_some() && !changes_experts
    }

    fn read_input(&mut self, index: usize, step: &Step) -> Result<()> {
        let layer = &self.layers[index];
        let network = layer.network.as_ref().expect("the CPU can help");
        self.input.resize(layer.token_count(step) * network.input_width, 0.0);
        self.gpu.read(network.input, &mut self.input)
    }

    /// Queues the copies of some misses, and of the table.
    fn fetch(&mut self, index: usize, experts: &[usize]) -> Result<()> {
        let layer = &mut self.layers[index];
        layer.is_table_stale |= !experts.is_empty();
        for (&expert, slot) in experts.iter().zip(self.cache.insert(index, experts, false)) {
            self.gpu.upload(self.pools[layer.slots.pool].addresses[slot], layer.packed.expert(expert))?;
        }
        self.upload_table(index)
    }

    /// An LRU cache is of use only if it holds the experts of a few steps.
    fn admission(&self, index: usize, needed_count: usize) -> Admission {
        let pool = self.layers[index].slots.pool;
        let step_count = needed_count * self.layers.iter().filter(|layer| layer.slots.pool == pool).count();
        if 2 * step_count <= self.pools[pool].addresses.len() { Admission::Always } else { Admission::IfRecent }
    }

    /// Computes some rows of a layer, and puts them over what the GPU makes of them. Returns the CPU's seconds.
    fn compute_on_cpu(&mut self, index: usize, choices: &[Choice]) -> Result<f64> {
        let layer = &self.layers[index];
        let (Some(cpu), Some(network)) = (&mut self.cpu, &layer.network) else { unreachable!("the CPU can help") };
        let (results, seconds) = cpu.run(network, &layer.slots, &layer.packed, &self.input, choices)?;
        let address = self.gpu.model().address(network.output);
        for (choice, row) in choices.iter().zip(results.chunks(results.len() / choices.len())) {
            self.gpu.upload(address + (choice.row * size_of_val(row)) as u64, bytemuck::cast_slice(row))?;
        }
        Ok(seconds)
    }

    /// Whether a skill changes what some offloaded expert computes. It fails if the GPU has no room for that.
    fn examine_skill(&self, skill: &Skill) -> Result<bool> {
        let changed_stages = skill.stages(self.stages.iter())?;
        let mut changes_experts = false;
        // A stage in which a skill replaces any expert has all its experts on the GPU.
        let mut resident_bytes = 0;
        for layer in &self.layers {
            let experts = &layer.slots.experts;
            changes_experts |= experts.weights().any(|id| skill.adapters().contains_key(&id));
            for (&index, stage) in changed_stages.range(experts.stages.clone()) {
                changes_experts = true;
                if let (Stage::Projections(new), Stage::Projections(old)) = (stage, &self.stages[index])
                    && new.projections != old.projections
                {
                    let weights = new.weight_lists().flatten();
                    resident_bytes += weights.map(|id| weight_bytes(&skill.plan().weights()[id.0])).sum::<usize>();
                }
            }
        }
        if resident_bytes > 0 {
            ensure!(
                self.gpu.cache_memory().room.is_none_or(|room| resident_bytes <= room),
                [Remedy::RaiseMemoryCap, Remedy::Advice("give its layers to the CPU, or run it as a model")],
                "the skill replaces experts whose layers would take {} MB more of the GPU",
                resident_bytes.div_ceil(1_000_000)
            );
        }
        Ok(changes_experts)
    }
}

/// It measures no memory bandwidth, since that of the GPU is not what limits it.
impl Executor for OffloadExecutor {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        if step.drafting || step.tokens.is_empty() {
            return self.gpu.submit(step);
        }
        let outcome = self.run(step);
        if outcome.is_err() {
            // Some expert may have got a slot and never have been copied there.
            (0..self.layers.len()).for_each(|layer| self.cache.evict(layer));
        }
        outcome
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        self.gpu.wait(ticket)
    }

    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.gpu.write(value, numbers)
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        self.gpu.read(value, numbers)
    }

    fn cache_memory(&self) -> CacheMemory {
        self.gpu.cache_memory()
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.gpu.allocate(kind, number)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.skills_of_experts.remove(&slot);
        self.gpu.set_skill(slot, None)?;
        let Some(skill) = skill else { return Ok(()) };
        if self.examine_skill(skill)? {
            self.skills_of_experts.insert(slot);
        }
        self.gpu.set_skill(slot, Some(skill))
    }

    fn samples_tokens(&self) -> bool {
        self.gpu.samples_tokens()
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        self.gpu.wait_for_samples(ticket)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        self.gpu.logits_of(outputs)
    }

    fn start_profile(&mut self) -> Result<()> {
        self.gpu.start_profile()
    }

    fn take_profile(&mut self) -> Result<Vec<Interval>> {
        self.gpu.take_profile()
    }

    fn take_expert_traffic(&mut self) -> Option<ExpertTraffic> {
        let Sharing { link_bytes_per_second, cpu_bytes_per_second, .. } = self.sharing;
        Some(ExpertTraffic { link_bytes_per_second, cpu_bytes_per_second, ..std::mem::take(&mut self.traffic) })
    }
}
