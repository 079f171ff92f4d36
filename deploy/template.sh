#!/usr/bin/env bash
# Builds the image and both Flex Templates, or runs one of them.
#
#   deploy/template.sh build
#   deploy/template.sh run netcdf 'netcdf_sources=gs://b/tas_*.nc' target=gs://b/tas.zarr chunks=time=200
#   deploy/template.sh run h5ad h5ad_sources=gs://b/samples/ target=gs://b/atlas.zarr qc=true
#
# Set PROJECT, REGION, BUCKET (a name, without gs://) and IMAGE (an Artifact Registry tag).
set -euo pipefail
cd "$(dirname "$0")/.."
: "${PROJECT:?}" "${REGION:?}" "${BUCKET:?}" "${IMAGE:?}"
templates="gs://$BUCKET/beam-io/templates"

case "${1:-} ${2:-}" in
"build ")
    docker build --platform linux/amd64 --file deploy/Dockerfile --tag "$IMAGE" .
    docker push "$IMAGE"
    for pipeline in netcdf h5ad; do
        gcloud dataflow flex-template build "$templates/$pipeline.json" --project "$PROJECT" \
            --image "$IMAGE" --sdk-language PYTHON --metadata-file "deploy/$pipeline.metadata.json"
    done
    ;;
"run netcdf" | "run h5ad")
    pipeline=$2
    shift 2
    # gcloud splits on commas unless told another separator, and values here hold commas.
    parameters="^|^sdk_container_image=$IMAGE|sdk_location=container$(printf '|%s' "$@")"
    gcloud dataflow flex-template run "beam-io-$pipeline-$(date +%Y%m%d-%H%M%S)" \
        --project "$PROJECT" --region "$REGION" --temp-location "gs://$BUCKET/beam-io/temp" \
        --template-file-gcs-location "$templates/$pipeline.json" --parameters "$parameters"
    ;;
*)
    echo "usage: $0 build | run netcdf|h5ad NAME=VALUE..." >&2
    exit 2
    ;;
esac
