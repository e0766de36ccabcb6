//! Captures what each run of a controller logs.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, Once, OnceLock};

use tokio::time::Instant;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};

tokio::task_local! {
    /// Tests run side by side and share one subscriber, so each controller's task carries its own log.
    static LOG: Log;
}

#[derive(Clone)]
pub struct Log {
    epoch: Instant,
    lines: Arc<Mutex<Vec<String>>>,
    first_error: Arc<OnceLock<String>>,
}

impl Log {
    /// Each line begins with the seconds since `epoch`.
    pub fn new(epoch: Instant) -> Self {
        static SUBSCRIBE: Once = Once::new();
        SUBSCRIBE.call_once(|| {
            let only_kuryr = Targets::new().with_target("kuryr", Level::DEBUG);
            let subscriber = tracing_subscriber::registry().with(Capture).with(only_kuryr);
            tracing::subscriber::set_global_default(subscriber).unwrap();
        });
        Self { epoch, lines: Arc::default(), first_error: Arc::default() }
    }

    pub fn capture<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        LOG.scope(self.clone(), work)
    }

    /// The controller logs an error only when it has caught a panic of its own.
    pub fn first_error(&self) -> Option<&String> {
        self.first_error.get()
    }

    pub fn lines(&self) -> Vec<String> {
        self.lines.lock().unwrap().clone()
    }
}

struct Capture;

impl<S: Subscriber> Layer<S> for Capture {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Ok(log) = LOG.try_with(Log::clone) else { return };
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                let line = format!("{:8.3} {} {value:?}", log.epoch.elapsed().as_secs_f64(), event.metadata().level());
                if *event.metadata().level() == Level::ERROR {
                    log.first_error.get_or_init(|| line.clone());
                }
                log.lines.lock().unwrap().push(line);
            }
        });
    }
}
