use super::*;

/// Runs `work` on a thread and a runtime of its own, and returns when both have ended.
async fn on_a_worker(site: &Upstream, work: impl AsyncFnOnce(&Upstream) + Send + 'static) {
    let site = site.clone();
    let worker = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(work(&site));
    });
    tokio::task::spawn_blocking(|| worker.join()).await.unwrap().unwrap();
}

async fn post(site: &Upstream) {
    assert_eq!(fetch(site, "POST").await.unwrap(), "ok");
}

#[tokio::test]
async fn workers_and_sites_share_no_connection_however_many_come_and_go() {
    let (origin, connections) = answering(OK).await;
    let (site, other_site) = (upstream(&origin), upstream(&origin));
    post(&site).await;
    post(&other_site).await;
    for _ in 0..300 {
        on_a_worker(&site, post).await;
    }
    post(&site).await;
    assert_eq!(connections.get(), 302);
}

#[tokio::test]
async fn a_worker_that_ends_leaves_no_connection_open() {
    let (origin, mut closes) = reporting_closes().await;
    let site = upstream(&origin);
    for _ in 0..3 {
        on_a_worker(&site, post).await;
        closes().await;
    }
}

#[tokio::test]
async fn health_checks_outlast_the_worker_that_began_them() {
    let (site, is_well) = checked().await;
    is_well.store(false, Ordering::SeqCst);
    on_a_worker(&site, async |site| fetch_until(site, "other").await).await;
    is_well.store(true, Ordering::SeqCst);
    fetch_until(&site, "ok").await;
}
