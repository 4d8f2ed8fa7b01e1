//! The queue that packs matrices while they are uploaded.

use crate::support::*;
use lowbeam_codec::{Codec, Matrix, Storage, Tensor};
use lowbeam_gpu::kernel::{Target, pack};
use lowbeam_gpu::{DeviceCopy, DeviceMemory, DeviceModel, UnpackedMatrix, UploadQueue};
use lowbeam_plan::{Builder, Error, Index, Plan, Result};
use std::sync::{Arc, Mutex};

/// A device whose memory is a vector.
#[derive(Default)]
struct QueueingMemory {
    bytes: Vec<u8>,
    queue: UploadQueue,
    queued: Vec<(usize, UnpackedMatrix)>,
}

impl DeviceMemory for QueueingMemory {
    fn zeroed(&mut self, _: usize) -> Result<u64> {
        Ok(256)
    }

    fn upload(&mut self, _: &[u8]) -> Result<u64> {
        Ok(256)
    }

    fn queue_matrix(&mut self, matrix: UnpackedMatrix) -> Result<Option<u64>> {
        let address = self.bytes.len();
        self.bytes.resize(address + matrix.sections.bytes().next_multiple_of(256), 0);
        self.queued.push((address, matrix.clone()));
        self.queue.push(address as u64, matrix);
        Ok(Some(address as u64))
    }
}

fn queue(plan: &Plan, target: &Target) -> QueueingMemory {
    let mut memory = QueueingMemory::default();
    DeviceModel::load(plan, CAPACITY, target, &mut memory).unwrap();
    memory
}

/// Staging memory that is not zeros, like that of a buffer in its second use.
fn used_staging(bytes: usize) -> Result<Vec<u8>> {
    Ok(vec![0xA5; bytes])
}

/// A plan whose LM head is this matrix.
fn plan_with(head: Matrix) -> Plan {
    let mut builder = Builder::default();
    let table = builder.weight(random_matrix(Codec::F16, 3, head.cols()));
    let head = builder.weight(head);
    let x = builder.embed(table, Index::Token, 1.0).unwrap();
    let x = builder.gather(x).unwrap();
    let logits = builder.linear(x, head, None).unwrap();
    builder.finish(logits).unwrap()
}

/// Checks that each weight is reported once, and arrives as it would if it were packed whole.
fn assert_arrives_whole(plan: Plan, target: &Target) {
    let reported = Arc::new(Mutex::new(Vec::new()));
    let observed = reported.clone();
    let plan = plan.with_load_observer(move |id| observed.lock().unwrap().push(id.0));
    let QueueingMemory { mut bytes, queue, queued } = queue(&plan, target);
    let write = |copies: &[DeviceCopy]| {
        for &(address, source) in copies {
            bytes[address as usize..][..source.len()].copy_from_slice(source);
        }
        Ok(())
    };
    queue.run(&plan, used_staging, write).unwrap();

    assert_eq!(queued.len(), plan.weights().iter().filter(|matrix| matrix.has_plain_rows()).count());
    for (address, UnpackedMatrix { matrix, sections, .. }) in queued {
        let whole = pack::whole(&matrix.open().unwrap(), matrix.codec(), target).unwrap();
        assert_eq!(sections.layout, whole.layout);
        assert!(bytes[address..][..sections.bytes()] == whole.bytes, "{matrix:?}");
    }
    let mut reported = reported.lock().unwrap();
    reported.sort_unstable();
    assert_eq!(*reported, Vec::from_iter(0..plan.weights().len()));
}

#[test]
fn every_codec_arrives_as_it_is_packed_whole() {
    for &codec in Codec::ALL {
        for target in [CUDA, WGSL] {
            let cols = 288_usize.next_multiple_of(codec.col_multiple());
            assert_arrives_whole(plan_with(random_matrix(codec, 37, cols)), &target);
        }
    }
}

/// Only the first piece has the column factors of q8_2f, or the table of a grid.
#[test]
fn large_matrices_arrive_in_pieces() {
    for (codec, rows) in [(Codec::Q8TwoField, 1100), (Codec::Iq3S, 1300), (Codec::Bf16, 700)] {
        assert_arrives_whole(plan_with(random_matrix(codec, rows, 4096)), &WGSL);
    }
}

#[test]
fn many_matrices_share_few_buffers_even_on_the_only_thread_of_a_pool() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    pool.install(|| assert_arrives_whole(tiny("qwen3_moe"), &CUDA));
}

#[test]
fn a_failed_copy_ends_the_packing_with_its_own_error() {
    let plan = tiny("qwen3_moe");
    let outcome = queue(&plan, &CUDA).queue.run(&plan, used_staging, |_| Err(Error::new("the card is gone")));
    assert_eq!(outcome.unwrap_err().cause(), "the card is gone");
}

#[test]
fn a_damaged_matrix_fails_the_upload() {
    struct Damaged(Vec<u8>);

    impl Storage for Damaged {
        fn bytes(&self) -> &[u8] {
            &self.0
        }

        fn verify(&self) -> std::result::Result<(), String> {
            Err("its hash differs".into())
        }
    }

    let tensor = Tensor::new("head", Codec::F16, vec![4, 32], Arc::new(Damaged(vec![0; 256]))).unwrap();
    let plan = plan_with(tensor.matrix().unwrap());
    let outcome = queue(&plan, &CUDA).queue.run(&plan, used_staging, |_| Ok(()));
    assert_eq!(outcome.unwrap_err().cause(), "tensor head: its hash differs");
}
