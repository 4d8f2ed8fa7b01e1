//! The schedule, with sizes in place of models and numbers in place of requests.

use super::*;
use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);

/// A schedule with a loader that does its steps at once, on one device.
struct Simulation {
    schedule: Schedule<usize, usize>,
    sizes: Vec<usize>,
    device_size: usize,
    now: Instant,
    /// The requests under way, each with its model.
    running: Vec<(usize, ModelId)>,
    loads: usize,
}

impl Simulation {
    fn new(sizes: &[usize], device_size: usize) -> Self {
        let now = Instant::now();
        let mut schedule = Schedule::default();
        schedule.slots.extend((0..sizes.len() as ModelId).map(|id| (id, Slot::new(KeepAlive::For(MINUTE), now))));
        Self { schedule, sizes: sizes.to_vec(), device_size, now, running: Vec::new(), loads: 0 }
    }

    fn send(&mut self, request: usize, id: ModelId, keep_alive: Option<KeepAlive>) {
        match self.schedule.try_use(id, keep_alive) {
            Some(_) => self.running.push((request, id)),
            None => self.schedule.enqueue(id, keep_alive, request),
        }
        self.settle();
    }

    fn end(&mut self, request: usize) {
        let index = self.running.iter().position(|&(running, _)| running == request).unwrap();
        let (_, id) = self.running.remove(index);
        self.now += Duration::from_millis(1);
        self.schedule.release(id, self.now);
        self.settle();
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.settle();
    }

    fn settle(&mut self) {
        loop {
            match self.schedule.next_step(self.now) {
                Step::Admit(id, _, requests) => self.running.extend(requests.into_iter().map(|request| (request, id))),
                Step::Load(id) => self.load(id),
                Step::Unload(id, _) => assert!(self.running.iter().all(|&(_, used)| used != id), "{id} is in use"),
                Step::Wait(_) => return,
            }
        }
    }

    fn load(&mut self, id: ModelId) {
        let size = self.sizes[id as usize];
        let held: usize = self.schedule.slots.values().filter_map(|slot| slot.model).sum();
        if held + size <= self.device_size {
            self.schedule.loaded(id, size, self.now);
            self.loads += 1;
        } else {
            assert!(self.schedule.crowded_out(id, |_| true));
        }
    }

    fn loaded(&self) -> Vec<ModelId> {
        self.schedule.slots.iter().filter(|(_, slot)| slot.model.is_some()).map(|(&id, _)| id).collect()
    }

    fn running_requests(&self) -> Vec<usize> {
        self.running.iter().map(|&(request, _)| request).collect()
    }
}

#[test]
fn the_least_recently_used_idle_model_goes_first() {
    let mut simulation = Simulation::new(&[1, 1, 1, 1], 3);
    // Model 0 has been busy since the start, and model 2 has been idle for longer than model 1.
    for (request, id) in [(0, 0), (1, 1), (2, 2)] {
        simulation.send(request, id, None);
    }
    simulation.end(2);
    simulation.end(1);
    simulation.send(3, 3, None);
    assert_eq!(simulation.loaded(), [0, 1, 3]);
}

#[test]
fn a_busy_model_drains_and_its_later_requests_wait_their_turn() {
    let mut simulation = Simulation::new(&[1, 1], 1);
    for (request, id) in [(0, 0), (1, 1), (2, 0), (3, 1)] {
        simulation.send(request, id, None);
    }
    assert_eq!(simulation.running_requests(), [0]);
    simulation.end(0);
    assert_eq!(simulation.running_requests(), [1, 3]);
    simulation.end(1);
    simulation.end(3);
    assert_eq!((simulation.running_requests(), simulation.loads), (vec![2], 3));
}

#[test]
fn a_drain_ends_when_the_request_that_caused_it_hangs_up() {
    let mut simulation = Simulation::new(&[1, 1], 1);
    for (request, id) in [(0, 0), (1, 1), (2, 0)] {
        simulation.send(request, id, None);
    }
    simulation.schedule.retain_waiters(|&request| request != 1);
    simulation.settle();
    assert_eq!((simulation.running_requests(), simulation.loads), (vec![0, 2], 1));
}

#[test]
fn a_model_expires_only_while_it_is_idle_and_a_keep_alive_lasts_until_it_does() {
    let mut simulation = Simulation::new(&[1], 1);
    simulation.send(0, 0, Some(KeepAlive::For(10 * MINUTE)));
    simulation.pass(60 * MINUTE);
    simulation.send(1, 0, None);
    simulation.end(0);
    simulation.end(1);
    simulation.pass(9 * MINUTE);
    assert_eq!(simulation.loaded(), [0]);
    simulation.pass(MINUTE);
    assert!(simulation.loaded().is_empty());

    simulation.send(2, 0, None);
    simulation.end(2);
    assert_eq!(simulation.schedule.next_step(simulation.now), Step::Wait(Some(simulation.now + MINUTE)));
}

#[test]
fn no_request_starves_under_endless_traffic_for_other_models() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sizes: Vec<usize> = (0..random.usize(2..6)).map(|_| random.usize(1..=4)).collect();
        let mut simulation = Simulation::new(&sizes, 4);
        // For each request that waits, the number of loads before it came.
        let mut waiting = BTreeMap::new();
        for request in 0..300 {
            // Most requests are for the first model, which without a drain would never be idle.
            let id = if random.bool() { 0 } else { random.u64(..sizes.len() as u64) };
            waiting.insert(request, simulation.loads);
            simulation.send(request, id, None);
            waiting.retain(|request, _| !simulation.running_requests().contains(request));
            while simulation.running.len() > random.usize(0..4) && random.u8(..8) > 0 {
                simulation.end(simulation.running[0].0);
                waiting.retain(|request, _| !simulation.running_requests().contains(request));
            }
            assert!(waiting.values().all(|loads| simulation.loads - loads < sizes.len()), "seed {seed}");
            assert!(waiting.is_empty() || !simulation.running.is_empty(), "seed {seed} is stuck");
            assert!(waiting.keys().all(|oldest| request - oldest < 150), "seed {seed}");
        }
    }
}
