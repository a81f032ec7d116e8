"""A weight cache on Ray. What is exported here is the public interface; importing it loads neither torch nor Ray."""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.platform != "linux":
    raise ImportError(f"raywei runs only on Linux, whose locks, mappings and /proc it needs. This is {sys.platform}.")

if TYPE_CHECKING:
    from raywei.checkpoint.load import load
    from raywei.compiled.cache import CompileCache, compile_cache
    from raywei.contracts.cohort import Cohort
    from raywei.contracts.config import (
        CapacityPolicy,
        HostWeightRuntimeConfig,
        IntegrityPolicy,
        ProductionPolicy,
        RemoteImportPolicy,
        RemoteOnMiss,
        RuntimeMode,
        StorageClass,
        StorageDomainPolicy,
        StorageScope,
        ValidationLevel,
        WaitPolicy,
    )
    from raywei.contracts.failures import FailureCode, HostWeightError, HostWeightFailure, ResolutionStage
    from raywei.contracts.identity import (
        AdaptationIdentity,
        ComponentIdentity,
        ProducerIdentity,
        RuntimeWeightLayout,
        WeightArtifactIdentity,
        WeightRepresentation,
        WeightSourceIdentity,
    )
    from raywei.contracts.manifest import (
        FileManifestEntry,
        PublicationMarker,
        TensorKind,
        TensorManifestEntry,
        WeightManifest,
    )
    from raywei.contracts.parallel import Parallel
    from raywei.contracts.protocols import (
        ArtifactWriter,
        BuildRequest,
        BundleWriter,
        CoordinationScope,
        HostWeightInspector,
        HostWeightStore,
        LookupPhase,
        ProductionMetadata,
        ProductionSourceMode,
        RemoteArtifactDescriptor,
        RemoteArtifactProvider,
        TensorFileWriter,
        TensorWriteSpec,
        WeightProducer,
        WeightProductionSpec,
        WeightRestorePlan,
        WeightRestorer,
    )
    from raywei.contracts.records import CanonicalJson, IdentityValidationError, ManifestValidationError
    from raywei.contracts.reports import (
        ArtifactInspection,
        ArtifactInventoryEntry,
        ArtifactInventoryState,
        AttemptResult,
        DomainInspection,
        HostWeightResolution,
        LeaseProvenance,
        MappedHostRegion,
        PostLoadPublicationOutcome,
        PostLoadPublicationReport,
        ResolutionAction,
        ResolutionAttempt,
        ResolutionOutcome,
        ResolutionReport,
        StoreResult,
        StoreStatus,
    )
    from raywei.integrations.huggingface.enable import enable
    from raywei.integrations.huggingface.pretrained import from_pretrained
    from raywei.integrations.huggingface.single_file import from_single_file
    from raywei.integrations.reports import ModelReport, report
    from raywei.integrations.updating.update import PreparedUpdate, prepare_update, update
    from raywei.integrations.vllm.data import for_data
    from raywei.integrations.vllm.serve import for_serve
    from raywei.numa.binding import bind_to_numa
    from raywei.offloading.offload import offload
    from raywei.offloading.sleep import Acknowledgement, sleep, wake
    from raywei.prewarming.prewarm import prewarm
    from raywei.prewarming.results import NodeResult, PrewarmedArtifact, PrewarmReport
    from raywei.publishing.api import Version, promote, publish, versions
    from raywei.rollouts.results import ReplicaResult, RolloutReport
    from raywei.rollouts.rollout import rollout
    from raywei.runtime.providers import register_provider
    from raywei.runtime.runtime import HostWeightRuntime
    from raywei.snapshot.producer import ModelProducer
    from raywei.snapshot.restore import ModelRestorer
    from raywei.store.lease import HostWeightLease, HostWeightLeaseCarrier

# Each is imported when it is first used, so that the command line starts quickly.
_NAMES = {
    "contracts.cohort": "Cohort",
    "contracts.config": (
        "CapacityPolicy HostWeightRuntimeConfig IntegrityPolicy ProductionPolicy RemoteImportPolicy RemoteOnMiss "
        "RuntimeMode StorageClass StorageDomainPolicy StorageScope ValidationLevel WaitPolicy"
    ),
    "contracts.failures": "FailureCode HostWeightError HostWeightFailure ResolutionStage",
    "contracts.identity": (
        "AdaptationIdentity ComponentIdentity ProducerIdentity RuntimeWeightLayout WeightArtifactIdentity "
        "WeightRepresentation WeightSourceIdentity"
    ),
    "contracts.manifest": "FileManifestEntry PublicationMarker TensorKind TensorManifestEntry WeightManifest",
    "contracts.parallel": "Parallel",
    "contracts.protocols": (
        "ArtifactWriter BuildRequest BundleWriter CoordinationScope HostWeightInspector HostWeightStore "
        "LookupPhase ProductionMetadata ProductionSourceMode RemoteArtifactDescriptor RemoteArtifactProvider "
        "TensorFileWriter TensorWriteSpec WeightProducer WeightProductionSpec WeightRestorePlan WeightRestorer"
    ),
    "contracts.records": "CanonicalJson IdentityValidationError ManifestValidationError",
    "contracts.reports": (
        "ArtifactInspection ArtifactInventoryEntry ArtifactInventoryState AttemptResult DomainInspection "
        "HostWeightResolution LeaseProvenance MappedHostRegion PostLoadPublicationOutcome "
        "PostLoadPublicationReport ResolutionAction ResolutionAttempt ResolutionOutcome ResolutionReport "
        "StoreResult StoreStatus"
    ),
    "compiled.cache": "CompileCache compile_cache",
    "integrations.huggingface.enable": "enable",
    "integrations.huggingface.pretrained": "from_pretrained",
    "integrations.huggingface.single_file": "from_single_file",
    "prewarming.prewarm": "prewarm",
    "integrations.reports": "ModelReport report",
    "integrations.updating.update": "PreparedUpdate prepare_update update",
    "integrations.vllm.data": "for_data",
    "integrations.vllm.serve": "for_serve",
    "store.lease": "HostWeightLease HostWeightLeaseCarrier",
    "numa.binding": "bind_to_numa",
    "checkpoint.load": "load",
    "offloading.offload": "offload",
    "offloading.sleep": "Acknowledgement sleep wake",
    "prewarming.results": "NodeResult PrewarmedArtifact PrewarmReport",
    "rollouts.results": "ReplicaResult RolloutReport",
    "rollouts.rollout": "rollout",
    "snapshot.producer": "ModelProducer",
    "snapshot.restore": "ModelRestorer",
    "publishing.api": "Version promote publish versions",
    "runtime.providers": "register_provider",
    "runtime.runtime": "HostWeightRuntime",
}
_MODULES = {name: f"raywei.{module}" for module, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'raywei' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


__all__ = [
    "Acknowledgement",
    "AdaptationIdentity",
    "ArtifactInspection",
    "ArtifactInventoryEntry",
    "ArtifactInventoryState",
    "ArtifactWriter",
    "AttemptResult",
    "BuildRequest",
    "BundleWriter",
    "CanonicalJson",
    "CapacityPolicy",
    "Cohort",
    "CompileCache",
    "ComponentIdentity",
    "CoordinationScope",
    "DomainInspection",
    "FailureCode",
    "FileManifestEntry",
    "HostWeightError",
    "HostWeightFailure",
    "HostWeightInspector",
    "HostWeightLease",
    "HostWeightLeaseCarrier",
    "HostWeightResolution",
    "HostWeightRuntime",
    "HostWeightRuntimeConfig",
    "HostWeightStore",
    "IdentityValidationError",
    "IntegrityPolicy",
    "LeaseProvenance",
    "LookupPhase",
    "ManifestValidationError",
    "MappedHostRegion",
    "ModelProducer",
    "ModelReport",
    "ModelRestorer",
    "NodeResult",
    "Parallel",
    "PostLoadPublicationOutcome",
    "PostLoadPublicationReport",
    "PreparedUpdate",
    "PrewarmReport",
    "PrewarmedArtifact",
    "ProducerIdentity",
    "ProductionMetadata",
    "ProductionPolicy",
    "ProductionSourceMode",
    "PublicationMarker",
    "RemoteArtifactDescriptor",
    "RemoteArtifactProvider",
    "RemoteImportPolicy",
    "RemoteOnMiss",
    "ReplicaResult",
    "ResolutionAction",
    "ResolutionAttempt",
    "ResolutionOutcome",
    "ResolutionReport",
    "ResolutionStage",
    "RolloutReport",
    "RuntimeMode",
    "RuntimeWeightLayout",
    "StorageClass",
    "StorageDomainPolicy",
    "StorageScope",
    "StoreResult",
    "StoreStatus",
    "TensorFileWriter",
    "TensorKind",
    "TensorManifestEntry",
    "TensorWriteSpec",
    "ValidationLevel",
    "Version",
    "WaitPolicy",
    "WeightArtifactIdentity",
    "WeightManifest",
    "WeightProducer",
    "WeightProductionSpec",
    "WeightRepresentation",
    "WeightRestorePlan",
    "WeightRestorer",
    "WeightSourceIdentity",
    "bind_to_numa",
    "compile_cache",
    "enable",
    "for_data",
    "for_serve",
    "from_pretrained",
    "from_single_file",
    "load",
    "offload",
    "prepare_update",
    "prewarm",
    "promote",
    "publish",
    "register_provider",
    "report",
    "rollout",
    "sleep",
    "update",
    "versions",
    "wake",
]
