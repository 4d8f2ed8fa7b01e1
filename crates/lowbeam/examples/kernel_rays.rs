//! A ray query: valid WGSL, which targets that lack ray queries refuse by that name.

use lowbeam::kernels::{ErrorKind, Feature, Gpu, Kernel, Language, Platform, Result, Runner};

const WGSL: &str = "
enable wgpu_ray_query;
@group(0) @binding(0) var scene: acceleration_structure;
@group(0) @binding(1) var<storage, read_write> distance: f32;

@compute @workgroup_size(1)
fn main_kernel() {
    var query: ray_query;
    let ray = RayDesc(RAY_FLAG_FORCE_OPAQUE, 0xffu, 0.0, 1e6, vec3f(0.0), vec3f(0.0, 0.0, 1.0));
    rayQueryInitialize(&query, scene, ray);
    while rayQueryProceed(&query) {}
    let hit = rayQueryGetCommittedIntersection(&query);
    distance = select(-1.0, hit.t, hit.kind != RAY_QUERY_INTERSECTION_NONE);
}";

fn main() -> Result<()> {
    let kernel = Kernel::new("probe", "the distance along z to the first surface, or -1", |_| WGSL.into());
    let params = kernel.defaults();

    let mut lacking = vec![Platform::new(Language::Cuda), Gpu::open(0)?.platform()];
    for language in [Language::Wgsl, Language::Msl, Language::Hlsl, Language::SpirV] {
        println!("{} bytes of {language}", kernel.emit(&params, &Platform::new(language))?.bytes().len());
        lacking.push(Platform::new(language).without(Feature::RayQueries));
    }
    for platform in lacking {
        let refusal = kernel.emit(&params, &platform).expect_err("it has no ray queries");
        println!("refused: {refusal}");
        assert!(refusal.kind() == ErrorKind::Unsupported && refusal.to_string().contains("ray queries"));
    }
    Ok(())
}
